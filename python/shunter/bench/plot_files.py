"""Where `--plot` draws. matplotlib is an optional extra, so modules that import it load after this check."""

import os
from importlib.util import find_spec
from pathlib import Path

from shunter._core import InvalidInput


def check_plot_file(file: Path) -> None:
    """Fails now if drawing would fail after the run."""
    if find_spec("matplotlib") is None:
        raise InvalidInput("--plot needs matplotlib: install it, or the extra `plot`")
    from matplotlib.backend_bases import FigureCanvasBase

    if file.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidInput(f"--plot must end in a format such as .png, .svg or .pdf, but is {file}")
    try:
        is_new = not os.path.lexists(file)
        file.open("ab").close()
        if is_new:
            file.unlink()
    except OSError as error:
        raise InvalidInput(f"--plot cannot write {file}: {error.strerror}") from error
