"""Two daemons, each in a network namespace of its own, pull from one detector.

    unshare --map-root-user --net python -m tools.faults.hosts

`unshare` gives the trial a private network, so the machine's own is not touched.
"""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tools.faults import harness

FRAME_COUNT, MISSING_EVENT = 2000, 1000
DETECTOR_ADDRESS, HOST_ADDRESSES = "10.0.0.1", ("10.0.0.2", "10.0.0.3")


def run_ip_command(arguments, command_prefix=()):
    subprocess.run([*command_prefix, "ip", *arguments.split()], check=True)


def create_host(stack, index, address):
    """Create network namespace number `index` with this IP `address`, until `stack` exits.

    Return the command prefix that runs a program in it.
    """
    namespace_process = stack.enter_context(
        subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    )
    stack.callback(namespace_process.kill)
    namespace = Path(f"/proc/{namespace_process.pid}/ns/net")
    harness.wait_until(
        lambda: namespace.readlink() != Path(f"/proc/{os.getpid()}/ns/net").readlink()
    )
    command_prefix = "nsenter", f"--net={namespace}"
    run_ip_command(f"link add port{index} type veth peer name eth0 netns {namespace_process.pid}")
    run_ip_command(f"link set port{index} master switch up")
    for arguments in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
        run_ip_command(arguments, command_prefix)
    return command_prefix


def run_trial(temporary_directory):
    if subprocess.check_output(["ip", "link", "show", "up"]):  # nothing is up in a new namespace
        raise SystemExit("run this under `unshare --map-root-user --net`")
    run_ip_command("link set lo up")
    run_ip_command("link add switch up type bridge")
    run_ip_command(f"address add {DETECTOR_ADDRESS}/24 dev switch")
    peer_flags = [
        argument for host in HOST_ADDRESSES for argument in ("--peer", f"tcp://{host}:31100")
    ]
    with ExitStack() as stack:
        detector, daemons = stack.enter_context(harness.FakeDetector(host=DETECTOR_ADDRESS)), []
        for index, host in enumerate(HOST_ADDRESSES):
            flags = "--link", f"tcp://{host}:31100", *peer_flags, "--http", f"{host}:9100"
            command_prefix = create_host(stack, index, host)
            daemon = harness.DaemonProcess(
                detector.url,
                temporary_directory / f"host{index}",
                *flags,
                command_prefix=command_prefix,
            )
            daemons.append(stack.enter_context(daemon))
        for daemon in daemons:
            daemon.wait_until_ready()
        detector.send_start("s", FRAME_COUNT)
        detector.send_images(
            "s", [event for event in range(FRAME_COUNT) if event != MISSING_EVENT], rate_hz=200
        )
        detector.send_end("s")

        def sum_metric(name):
            return sum(daemon.get_metrics()[name] for daemon in daemons)

        harness.wait_until(
            lambda: (
                sum_metric("frames_total") == FRAME_COUNT - 1 and sum_metric("missing_frames_total")
            )
        )
        summaries = [daemon.stop() for daemon in daemons]
    rows = [row for daemon in daemons for row in harness.audit_output(daemon.output_directory)]
    assert len({row["event"] for row in rows}) == len(rows) == FRAME_COUNT - 1
    logged, missing, faults = (
        [summary[key] for summary in summaries] for key in ("frames", "missing", "faults")
    )
    print(
        f"sent {FRAME_COUNT - 1} of {FRAME_COUNT} announced; "
        f"logged {logged}, missing {missing}, faults {faults}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_trial(Path(directory))
