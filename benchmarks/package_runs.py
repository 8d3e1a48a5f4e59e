"""Copy a finished study into the package: its weights, and what `resnet study figures` draws.

resnet study figures cifar10 --out study
python benchmarks/package_runs.py study
"""

import sys
from dataclasses import replace
from pathlib import Path

from common import parser_for

from resnetkit.core.files import read_json, to_json, write_atomically
from resnetkit.results.runs import Run
from resnetkit.results.studies import StudyResult
from resnetkit.studies import concluding, plain_words
from resnetkit.weights import catalogue, file


def package_weights(study, network):
    """Copy the weights of a network's first trial, unless the package has them already."""
    trial = network.trials[0]
    model = file.load(Run(study / "runs" / Path(trial.run).name).model)
    target = Path(catalogue.__file__).with_name(f"{network.model}.safetensors")
    if not target.exists():
        origin = (
            f"trained on CIFAR-10 for {network.steps:,} steps, "
            f"with --recipe paper --seed {trial.seed}"
        )
        file.save(replace(model, card=model.card.changed(origin=origin)), target)
    elif not same_tensors(model, file.load(target)):
        sys.exit(
            f"{network.model} already stands for other weights, and a released name keeps them."
        )


def same_tensors(first, second):
    others = second.network.state_dict()
    return all(tensor.equal(others[key]) for key, tensor in first.network.state_dict().items())


def without_folders(network):
    """Return a network's result with only the names of its runs, not their paths."""
    trials = [replace(trial, run=Path(trial.run).name) for trial in network.trials]
    return replace(network, trials=trials)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("study", type=Path)
    study = parser.parse_args().study
    result = read_json(study / f"{concluding.PACKAGED_STUDY}.json", StudyResult)
    conclusion_without_departures = plain_words.conclusion(result.claims, [])
    if result.conclusion.removesuffix(f" {concluding.ONE_SEED}") != conclusion_without_departures:
        parser.error(f"Only the paper's own experiment is packaged. {result.conclusion}")
    for network in result.results:
        package_weights(study, network)
    lines = ",\n".join(to_json(without_folders(network)) for network in result.results)
    write_atomically(concluding.PACKAGED_MEASUREMENTS, f"[\n{lines}\n]\n".encode())


if __name__ == "__main__":
    main()
