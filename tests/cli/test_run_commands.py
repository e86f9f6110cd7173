import socket

import h5py
import pytest

from tools.faults import harness

pytestmark = pytest.mark.slow


@pytest.fixture
def input_directory(tmp_path):
    harness.write_run(tmp_path / "run.h5", 2)
    harness.write_run(tmp_path / "lyso\udce9.h5", 2)
    (tmp_path / "text.h5").write_text("not HDF5")
    with h5py.File(tmp_path / "mask.h5", "w") as file:
        file["mask"] = harness.get_pixels(1).T > 6
    with h5py.File(tmp_path / "filter.h5", "w") as file:
        dataset = file.create_dataset(
            "data", (1, 64, 64), "u2", chunks=(1, 64, 64), compression=32999, allow_unknown_filter=1
        )
        dataset.id.write_direct_chunk((0, 0, 0), b"opaque")
    return tmp_path


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("replay absent.h5 -o out", "absent.h5"),
        ("replay text.h5 -o out", "text.h5"),
        ("replay lyso\udce9.h5 -o out", "not UTF-8"),
        ("replay filter.h5 -o out", "32999"),
        ("replay run.h5 -o out --mask mask.h5", "320 x 256"),
        ("replay run.h5 -o text.h5", "output directory"),
        ("live ipc://source -o out --http {port}", "in use"),
        ("live ipc://source -o out --forward tcp://127.0.0.1:{port}", "in use"),
        ("live ipc://source -o out --device gpu", "model.device"),
        ("live ipc://source -o out --link ipc://link", "--peer"),
        ("recover out", "holds no run"),
    ],
)
def test_invalid_input_gives_one_error_line_and_no_output(
    input_directory, busy_port, command, expected_text
):
    result = harness.run_hitfinder(*command.format(port=busy_port).split(), cwd=input_directory)
    (line,) = result.stderr.splitlines()
    assert result.returncode in (2, 3)
    assert line.startswith("hitfinder: ")
    assert expected_text in line
    assert not (input_directory / "out").exists()


def test_a_source_that_is_not_an_address_is_refused(tmp_path):
    result = harness.run_hitfinder("live", "eiger", "-o", tmp_path / "out")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("hitfinder: cannot connect to eiger")


def test_the_demo_judges_and_stores_every_frame(tmp_path):
    result = harness.run_hitfinder("demo", "--frames", 30, "-o", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("30 frames: ")
    assert len(harness.audit_output(tmp_path / "out", check_pixels=False)) == 30
    assert (tmp_path / "out/hits.geom").exists()
