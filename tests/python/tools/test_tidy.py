"""scripts/tidy.py checks a folder as one unit, and must report exactly what it would on each file."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

tidy = SimpleNamespace(**runpy.run_path(str(Path(__file__).resolve().parents[3] / "scripts/tidy.py")))

pytestmark = pytest.mark.skipif(not shutil.which(tidy.TIDY), reason=f"{tidy.TIDY} is not installed")

CLEAN = '#include "shared.h"\nint one() { return 1; }\n'


def unit_of(folder, *texts):
    (folder / "shared.h").write_text("#pragma once\n")
    paths = [folder / f"{index}.cpp" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return [tidy.Source(path, ("-Wall", "-Werror"), path.with_suffix(".passed")) for path in paths]


def test_files_that_include_the_same_header_pass_as_one_unit(tmp_path):
    assert tidy.findings_in([], unit_of(tmp_path, CLEAN, CLEAN.replace("one", "two"))) == ""


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("namespace a {} namespace b = a;", "misc-unused-alias-decls"),
        ("namespace { const int kUnused = 1; }", "unused-const-variable"),
        ('#include "shared.h"\n#include "shared.h"', "readability-duplicate-include"),
    ],
)
def test_a_finding_in_a_unit_names_its_own_file_and_fails_only_that(tmp_path, capsys, fault, check):
    clean, faulty = unit_of(tmp_path, CLEAN, fault)
    assert tidy.count_failures([], [clean, faulty]) == 1
    report = capsys.readouterr().out
    assert check in report
    assert f"{faulty.path}:" in report
    assert (clean.record.exists(), faulty.record.exists()) == (True, False)
