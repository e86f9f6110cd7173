from hitfinder.store.relocation import relocate_list


def test_only_lines_for_files_that_moved_with_the_list_change(tmp_path):
    (tmp_path / "frames_1.cxi").touch()
    other_lines = "/old dir/frames_archived.cxi //0\n/other run/frames_1.cxi //0\n"
    (tmp_path / "hits.lst").write_text(f"/old dir/frames_1.cxi //3\n{other_lines}")
    relocate_list(tmp_path / "hits.lst")
    assert (tmp_path / "hits.lst").read_text() == f"{tmp_path}/frames_1.cxi //3\n{other_lines}"


def test_another_path_to_the_same_directory_is_kept(tmp_path):
    (tmp_path / "frames_1.cxi").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "hits.lst").write_text(line := f"{tmp_path}/link/frames_1.cxi //0\n")
    relocate_list(tmp_path / "hits.lst")
    assert (tmp_path / "hits.lst").read_text() == line
