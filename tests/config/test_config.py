import re
from pathlib import Path

import pytest

from hitfinder.config import Config, load_config
from hitfinder.errors import InputError

EXAMPLE = Path(__file__).parents[2] / "configs/hitfinder.toml"


@pytest.fixture
def write_config(tmp_path):
    def write_file(text):
        (tmp_path / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "site.toml"

    return write_file


def test_example_file_has_the_defaults():
    assert load_config(EXAMPLE) == Config()


def test_commented_settings_in_the_example_file_are_valid(write_config):
    uncommented = re.sub(r"(?m)^# (\w+ = )", r"\1", EXAMPLE.read_text())
    assert load_config(write_config(uncommented)).workers.count == 8


@pytest.mark.parametrize(("flag_value", "expected"), [(5, 5), (None, 3)])
def test_flag_overrides_the_file_unless_it_is_none(flag_value, expected, write_config):
    path = write_config("[workers]\ncount = 3")
    assert load_config(path, {"workers.count": flag_value}).workers.count == expected


def test_paths_in_the_file_are_relative_to_the_file(write_config, tmp_path):
    config = load_config(write_config("[detector]\nmask = 'm.h5'\n[model]\nname = 'w.safetensors'"))
    assert config.detector.mask == tmp_path / "m.h5"
    assert config.model.name == str(tmp_path / "w.safetensors")


def test_paths_in_flags_are_relative_to_the_working_directory(write_config):
    config = load_config(write_config(""), {"detector.geometry": Path("g")})
    assert config.detector.geometry == Path.cwd() / "g"


def test_file_with_bom_and_crlf_loads(write_config):
    assert load_config(write_config(b"\xef\xbb\xbf[output]\r\nkeep_all = true\r\n")).output.keep_all


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[output]\nkeepall = true", "did you mean `keep_all`?"),
        ("[live]\nkeep_all = true", "did you mean `keep_all` under [output]?"),
        ("geometry = 'a'", "did you mean `geometry` under [detector]?"),
        ("[outptu]\nkeep_all = true", "did you mean the section [output]?"),
        ("[monitor]\nzzz = 1", "the choices are http, group_by"),
        ("[workers]\ncount = 0", "workers.count"),
        ("[output]\nmiss_share = nan", "output.miss_share"),
        ("[detector]\nmask = 3", "detector.mask"),
        ("[output", "is not TOML"),
        (b"\xff\xfe", "is not TOML"),
    ],
)
def test_invalid_file_is_rejected_with_a_hint(write_config, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(write_config(text))
