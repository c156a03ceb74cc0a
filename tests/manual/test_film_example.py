"""examples/film.py, against the sandbox on a socket."""

import runpy
import sys

import pytest

import sume_transport
from sume_transport.testing import Sandbox

from ..support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "film.py"))
SCENES = (ROOT / "examples" / "scenes.csv").read_text(encoding="utf-8")
HEADER = "scene,picture,action\n"


@pytest.fixture
def shoot(url, skipping, monkeypatch, tmp_path):
    monkeypatch.setenv("SUME_API_BASE_URL", url)
    monkeypatch.setenv("SUME_API_KEY", Sandbox.API_KEY)

    def shoot(text, *options):
        (tmp_path / "scenes.csv").write_text(text, encoding="utf-8")
        paths = (str(tmp_path / name) for name in ("scenes.csv", "film"))
        monkeypatch.setattr(sys, "argv", ["film.py", *paths, *options])
        EXAMPLE["main"]()
        return {file.name: file.read_bytes() for file in tmp_path.glob("film/*")}

    return shoot


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "scenes.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(scene) for scene in EXAMPLE["read_scenes"](path)]

    return read


def test_a_rewording_an_insert_and_a_redo_buy_what_the_dry_run_said(sandbox, shoot, capsys):
    assert shoot(SCENES, "--dry-run") == {}
    first = shoot(SCENES)
    assert first["film.m3u"].decode().split() == [
        *("harbour.mp4", "crossing.mp4", "storm.mp4", "café.mp4")
    ]
    assert (shoot(SCENES), sandbox.charges) == (first, 8)

    edited = SCENES.replace("leaves", "slips from").replace(HEADER, HEADER + "title,A map,Zoom\n")
    sume_transport.redo("film/storm/video")
    capsys.readouterr()
    assert (shoot(edited, "--dry-run"), sandbox.charges) == (first, 8)
    assert "Would buy 4 jobs, for about 3.96 USD" in capsys.readouterr().out

    second = shoot(edited)
    changed = {name for name in second if second[name] != first.get(name)}
    assert changed == {"title.mp4", "harbour.mp4", "storm.mp4", "film.m3u"}
    assert sandbox.charges == 12


def test_a_capped_run_says_so_and_the_next_goes_on(sandbox, shoot, capsys):
    with pytest.raises(SystemExit, match="1"):
        shoot(SCENES, "--max-usd", "5")
    assert "BudgetExceeded" in capsys.readouterr().err and sandbox.charges == 5
    assert (len(shoot(SCENES, "--max-usd", "5")), sandbox.charges) == (5, 8)


@pytest.mark.parametrize(
    "saved",
    [
        '\ufeffscene,picture,action\r\ncafé,"Fog, at dawn",A boat\r\n',
        "sep=;\nScene;Picture;Action;\ncafé;Fog, at dawn;A boat;\n;;;\n",
        "My film\n\nACTION\tNotes\tScene\tPicture\rA boat\tlater\tcafé\tFog, at dawn",
        'scene, picture, action\n cafe\u0301 , "Fog,\nat\xa0dawn", A  boat\n' + HEADER,
    ],
    ids=["Excel", "semicolons", "a title and tabs", "by hand"],
)
def test_a_scene_is_the_same_however_it_was_saved(read, saved):
    assert read(saved) == [("café", "Fog, at dawn", "A boat")]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (HEADER + "one,Fog, at dawn,A boat\n", "line 2 has text in no column"),
        (HEADER + 'one,"Fog,A boat\ntwo,Sun,A gull\n', "line 3: unexpected end"),
        (HEADER + "one,Fog\n", "line 2 has no action"),
        (HEADER + "one,Fog,A boat\nOne,Sun,A gull\n", "line 3 repeats the scene"),
        (HEADER + "../one,Fog,A boat\n", "letters and digits"),
        ("scene,picture,action,picture\n", "once"),
        ("scene,prompt\n", "no line names the columns"),
        (HEADER, "no scenes"),
        (SCENES.encode("cp1252"), "CSV UTF-8"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_doubtful_file_gets_its_cause(read, saved, cause):
    with pytest.raises(ValueError, match=cause):
        read(saved)
