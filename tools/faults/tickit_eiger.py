"""Process both stream versions of Diamond's EIGER simulator with `hitfinder live`.

The simulator needs an older cbor2, so it has an environment of its own:

    python -m venv sim && sim/bin/pip install tickit-devices 'cbor2<6'
    python -m tools.faults.tickit_eiger sim/bin/tickit
"""

import argparse
import json
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

from tools.faults import harness

FRAME_COUNT = 10


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_trial(tickit_executable, temporary_directory):
    http_port, legacy_port, cbor_port = (find_free_port() for _ in range(3))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_put(module, path, value=None):
        url = f"http://127.0.0.1:{http_port}/{module}/api/1.8.0/{path}"
        body = json.dumps({} if value is None else {"value": value}).encode()
        with opener.open(urllib.request.Request(url, body, method="PUT"), timeout=120):
            return True

    def try_initialize():
        with suppress(OSError):
            return send_put("detector", "command/initialize")

    device = {"type": "tickit_devices.eiger.Eiger", "name": "eiger", "inputs": {}}
    device |= {"host": "127.0.0.1", "port": http_port, "stream_host": "127.0.0.1"}
    device |= {"stream_legacy_port": legacy_port, "stream_cbor_port": cbor_port}
    (temporary_directory / "eiger.yaml").write_text(json.dumps([device]))
    with (temporary_directory / "tickit.log").open("w") as log:
        simulator = subprocess.Popen(
            [tickit_executable, "all", temporary_directory / "eiger.yaml"], stdout=log, stderr=log
        )
    try:
        harness.wait_until(try_initialize, "the simulator's start")
        send_put("detector", "config/trigger_mode", "ints")
        send_put("detector", "config/nimages", FRAME_COUNT)
        for protocol_name, stream_format, port in (
            ("dectris-v1", "legacy", legacy_port),
            ("dectris-v2", "cbor", cbor_port),
        ):
            with harness.DaemonProcess(
                f"tcp://127.0.0.1:{port}",
                temporary_directory / protocol_name,
                "--protocol",
                protocol_name,
            ) as daemon:
                daemon.wait_until_ready()
                send_put("stream", "config/format", stream_format)
                for command in ("arm", "trigger", "disarm"):
                    send_put("detector", f"command/{command}")
                with suppress(TimeoutError):
                    harness.wait_until(
                        lambda process=daemon: process.get_metrics()["frames_total"] >= FRAME_COUNT,
                        "",
                        30,
                    )
                summary = daemon.stop()
            harness.audit_output(temporary_directory / protocol_name, check_pixels=False)
            verdicts = {verdict: count for verdict, count in summary["verdicts"].items() if count}
            print(f"{protocol_name}: {FRAME_COUNT} sent, {verdicts}, faults {summary['faults']}")
    finally:
        simulator.kill()
        simulator.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tickit", help="the simulator's executable")
    with tempfile.TemporaryDirectory() as directory:
        run_trial(parser.parse_args().tickit, Path(directory))
