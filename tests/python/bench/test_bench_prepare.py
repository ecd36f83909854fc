"""`shunter bench prepare`."""

import shutil

from typer.testing import CliRunner

from shunter.bench.cli.commands import app


def test_it_times_turns_and_masks(endless_model, tmp_path):
    folder = shutil.copytree(endless_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("<tool_call>{{ tools | length }}{{ messages | tojson }}")
    result = CliRunner().invoke(app, ["prepare", str(folder), "--tokens", "3000", "--device", "cpu"])
    assert result.exit_code == 0, result.output
    times = {line[:26].strip(): float(line[26:-2].replace(",", "")) for line in result.stdout.splitlines()}
    assert list(times)[1::3] == ["next turn", "one mask"]
    assert min(times.values()) > 0
