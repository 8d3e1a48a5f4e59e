"""Copy a finished study into the package: each network's weights, and what `resnet study figures` draws.

resnet study figures cifar10 --out study
python benchmarks/package_runs.py study
"""

import argparse
from dataclasses import replace
from pathlib import Path

from resnetkit.core.files import read_json, to_json, write_atomically
from resnetkit.results.runs import Run
from resnetkit.results.studies import StudyResult
from resnetkit.studies import concluding, plain_words
from resnetkit.weights import catalogue, file


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", type=Path)
    study = parser.parse_args().study
    result = read_json(study / f"{concluding.PACKAGED_STUDY}.json", StudyResult)
    if result.conclusion.removesuffix(f" {concluding.ONE_SEED}") != plain_words.conclusion(
        result.claims, []
    ):
        parser.error(f"Only the paper's own experiment is packaged. {result.conclusion}")
    lines = []
    for entry in result.results:
        first, target = (
            entry.trials[0],
            Path(catalogue.__file__).with_name(f"{entry.model}.safetensors"),
        )
        model = file.load(Run(study / "runs" / Path(first.run).name).model)
        origin = f"trained on CIFAR-10 for {entry.steps:,} steps, with --recipe paper --seed {first.seed}"
        if not target.exists():
            file.save(replace(model, card=model.card.changed(origin=origin)), target)
        elif not same_tensors(model, file.load(target)):
            parser.error(
                f"{entry.model} already stands for other weights, and a released name keeps them."
            )
        lines.append(
            to_json(
                replace(
                    entry, trials=[replace(one, run=Path(one.run).name) for one in entry.trials]
                )
            )
        )
    write_atomically(
        concluding.PACKAGED_MEASUREMENTS, ("[\n" + ",\n".join(lines) + "\n]\n").encode()
    )


def same_tensors(first: file.Model, second: file.Model) -> bool:
    others = second.network.state_dict()
    return all(tensor.equal(others[key]) for key, tensor in first.network.state_dict().items())


if __name__ == "__main__":
    main()
