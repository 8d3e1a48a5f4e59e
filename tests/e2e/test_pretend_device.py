"""The accelerator's code path, on a machine that may have none."""

from helpers import ROOT, python


def test_the_accelerator_tests_pass_on_the_pretend_device(tmp_path):
    """To see one failure at a time: pytest --pretend-device tests/accelerator"""
    options = ["--pretend-device", "--tb=short", f"--basetemp={tmp_path / 'inner'}"]
    options += ["-p", "no:cacheprovider"]
    process = python("-m", "pytest", ROOT / "tests/accelerator", *options, OMP_NUM_THREADS="1")
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    assert "skipped" not in output
