"""The study `figures` from resnetkit's own runs at full length, whose measurements are in the package.

benchmarks/package_runs.py writes those, and each network's weights, from a finished study.
"""

from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, occupied, read_json
from resnetkit.results.runs import default_folder
from resnetkit.results.studies import NetworkResult, StudyResult
from resnetkit.studies import claims, concluding, departures
from resnetkit.studies.experiments import EXPERIMENTS

STUDY = "figures"
MEASUREMENTS = Path(__file__).with_name("cifar10_runs.json")
SOURCE = "These are the runs that come with resnetkit, by the paper's recipe at full length. Nothing was trained now."
NOTES = (
    "The curve of cifar-resnet20 was read back from a plot of its run, and lacks about one training error in eight.",
    "cifar-plain56 was scored in bf16. In fp32 it gets four more test images right.",
)


def draw(out: PathLike | None) -> StudyResult:
    folder = Path(out or default_folder(STUDY, resume=False))
    if occupied(folder):
        raise ResnetkitError(
            f"{folder} is already used, and is never overwritten. Choose another --out."
        )
    measured = read_json(MEASUREMENTS, list[NetworkResult])
    tested = list(EXPERIMENTS[STUDY].claims(measured))
    one_seed = [departures.ONE_SEED] if any(len(entry.trials) == 1 for entry in measured) else []
    result = StudyResult(
        out=str(folder),
        study=STUDY,
        data="cifar10",
        report=str(folder / f"{STUDY}.html"),
        shortened=False,
        conclusion=claims.conclusion(
            tested, [*claims.gaps_to_the_paper(measured), SOURCE, *one_seed]
        ),
        claims=tested,
        results=measured,
        notes=list(NOTES),
    )
    concluding.write(result, NOTES)
    return result
