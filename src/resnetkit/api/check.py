"""`check`."""

from resnetkit.config.hardware import Hardware
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data import groups
from resnetkit.data.checks.inspection import check_files, training_split
from resnetkit.data.dataset import Data
from resnetkit.results import CheckResult
from resnetkit.tasks import registry


def check(
    data: Data,
    *,
    task: str | None = None,
    label_separator: str | None = None,
    group: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> CheckResult:
    """Decode every image of `data` and list what is wrong. Raises if it cannot be trained on."""
    reporter, workers = Reporter(progress), Hardware.checked(None, None, threads).workers
    chosen, listed = registry.open_data(data, task, label_separator, reporter)
    dataset = check_files(groups.by_pattern(listed, group, reporter), workers, reporter).dataset
    groups.note_sizes(dataset, reporter)
    try:
        training_split(dataset)
    except ResnetkitError:
        reporter.note_problems(dataset.problems)  # they are often the cause
        raise
    return CheckResult(
        images=dataset.size,
        classes=list(dataset.classes),
        task=chosen.name,
        splits={name: len(split) for name, split in dataset.splits.items()},
        groups=groups.count(dataset),
        problems=dataset.problems,
        notes=reporter.notes,
    )
