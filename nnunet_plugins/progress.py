"""`progress.png`, at a cost that suits a run of minutes."""

import time
from collections.abc import Callable

import matplotlib

PLOT_SECONDS = 60.0
DOTS_PER_INCH = 30  # nnU-Net's figure measures 30 by 54 inches


class ProgressPlot:
    """Stands in for the logger's `plot_progress_png`, which nnU-Net calls after every epoch."""

    def __init__(self, plot: Callable[[str], None]) -> None:
        self.plot, self.drawn = plot, time.monotonic()

    def __call__(self, folder: str) -> None:
        if time.monotonic() - self.drawn > PLOT_SECONDS:
            self.draw(folder)

    def draw(self, folder: str) -> None:
        with matplotlib.rc_context({"figure.dpi": DOTS_PER_INCH, "savefig.dpi": DOTS_PER_INCH}):
            self.plot(folder)
        self.drawn = time.monotonic()
