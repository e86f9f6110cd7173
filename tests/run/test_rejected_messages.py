"""The limit on rejected/, which all workers of a run share."""

from hitfinder.config.run import OutputSettings
from hitfinder.store.rejected import RejectedMessageWriter


def test_rejected_messages_have_no_limit_by_default(tmp_path):
    with (tmp_path / "earlier.bin").open("wb") as sparse_file:
        sparse_file.truncate(300_000_000)
    (tmp_path / "rejected").mkdir()
    (tmp_path / "earlier.bin").rename(tmp_path / "rejected/0_0.bin")
    RejectedMessageWriter.from_config(tmp_path, OutputSettings()).write_message(1, [b"pixels"])
    assert (tmp_path / "rejected/1_0.bin").read_bytes() == b"pixels"


def test_a_limit_on_rejected_messages_is_shared_and_not_divided(tmp_path):
    writers = [RejectedMessageWriter(tmp_path, max_bytes=1e6) for _ in range(8)]
    for index, writer in enumerate(writers):
        writer.write_message(index, [bytes(400_000)])
    assert sorted(path.name for path in tmp_path.glob("rejected/*")) == ["0_0.bin", "1_0.bin"]
