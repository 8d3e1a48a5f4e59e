"""The hardware options that every command takes, as the user gave them."""

from dataclasses import dataclass
from typing import Self

from resnetkit.core.cores import cores_per_process
from resnetkit.core.errors import ResnetkitError, choose

AUTO = "auto"
DEVICES = ("cuda", "mps", "cpu")
PRECISIONS = ("fp32", "bf16", "fp16", "int16")
BACKENDS = ("native", "torch")
MAX_THREADS = 1024


@dataclass(frozen=True)
class Hardware:
    """The user's choices. `runtime.start` decides whatever is left at AUTO or None."""

    device: str = AUTO
    precision: str = AUTO
    threads: int | None = None
    backend: str = AUTO

    @classmethod
    def checked(
        cls,
        device: str | None,
        precision: str | None,
        threads: int | None,
        backend: str | None = None,
    ) -> Self:
        """Return the options of a public function, refusing any that are unknown."""
        device = (device or AUTO).lower()
        precision = (precision or AUTO).lower()
        backend = (backend or AUTO).lower()
        choose("device", device.partition(":")[0], [AUTO, *DEVICES])
        choose("precision", precision, [AUTO, *PRECISIONS])
        choose("back end", backend, [AUTO, *BACKENDS])
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise ResnetkitError(f"--threads must be from 1 to {MAX_THREADS}, not {threads}.")
        return cls(device, precision, threads, backend)

    @property
    def workers(self) -> int:
        """The number of threads for work that does not go through torch."""
        return self.threads or cores_per_process()
