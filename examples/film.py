"""Make a short film from a CSV of scenes, and pay only for what is new or changed.

    export SUME_API_KEY=...
    python examples/film.py examples/scenes.csv film --dry-run    # what would it cost?
    python examples/film.py examples/scenes.csv film --max-usd 20

Each scene gets a still from its `picture`, and then a video from that still and its `action`. The
folder gets the videos, and film.m3u, which plays them in order. Reword, add or move scenes, and run
it again. For another take of one video, and for what the film has cost:

    sume-transport redo film/storm/video
    sume-transport show film
"""

import argparse
import asyncio
import csv
import io
import os
import re
import sys
import unicodedata
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import httpx

import sume_transport

COLUMNS = ("scene", "picture", "action")


class Scene(NamedTuple):
    name: str
    picture: str
    action: str


# Making the film


async def shoot(client, scene, folder):
    with sume_transport.step(scene.name):
        body = {"model": "gpt-image-2", "prompt": scene.picture}
        still = await sume_transport.run_async(
            client, "/v1/image-router/generate", json=body, step="still"
        )
        link = still.artifacts[0]["url"]
        body = {"model": "seedance-2.5", "prompt": scene.action, "image_url": link}
        video = await sume_transport.run_async(
            client, "/v1/video-router/generate", json=body, step="video"
        )
    await sume_transport.download_async(client, video, folder / f"{scene.name}.mp4")


async def shoot_all(client, scenes, folder):
    """Returns whether every scene was made. One that fails does not stop the rest."""
    async with client:
        shots = (shoot(client, scene, folder) for scene in scenes)
        errors = await asyncio.gather(*shots, return_exceptions=True)
    for scene, error in zip(scenes, errors, strict=True):
        if error:
            said = [f"{scene.name}: {type(error).__name__}: {error}"]
            print(*said, *getattr(error, "__notes__", ()), file=sys.stderr)
    return not any(errors)


# Reading the scenes. A misread row would be paid for, so any doubt is an error.


def read_scenes(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError('it is not UTF-8. Save it as "CSV UTF-8"') from None
    scenes = {}
    for line, cells in read_rows(text):
        scene = Scene(*(cells.get(column, "") for column in COLUMNS))
        if not all(scene):
            raise ValueError(f"line {line} has no {COLUMNS[scene.index('')]}")
        if not re.fullmatch(r"\w[\w .-]*", scene.name):  # it names a file, and a step
            raise ValueError(f"line {line}: name the scene with letters and digits: {scene.name!r}")
        if scenes.setdefault(scene.name.casefold(), scene) is not scene:
            raise ValueError(f"line {line} repeats the scene {scene.name!r}")
    if not scenes:
        raise ValueError("it has no scenes")
    return list(scenes.values())


def read_rows(text):
    """Yields each row's line number, and its cells by column. A title may precede the header."""
    lines = io.StringIO(text).readlines()
    start = next((n for n, line in enumerate(lines) if is_header(line)), None)
    if start is None:
        raise ValueError(f"no line names the columns {', '.join(COLUMNS)}")
    rows = None
    try:
        delimiter = csv.Sniffer().sniff(lines[start], ",;\t|").delimiter
        rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        header = [tidy(cell).lower() for cell in next(rows)]
        if any(header.count(column) != 1 for column in COLUMNS):
            raise ValueError(f"line {start + 1} must name each of {', '.join(COLUMNS)} once")
        for row in rows:
            line, cells = start + rows.line_num, [tidy(cell) for cell in row]
            if any(cell and not column for column, cell in zip_longest(header, cells)):
                raise ValueError(f"line {line} has text in no column: is a quote missing?")
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"line {start + (rows.line_num if rows else 1)}: {error}") from None


def is_header(line):
    return set(COLUMNS) <= set(re.findall(r"\w+", line.lower()))


def tidy(cell):
    """An editor may change spaces, or how an accent is stored. Neither must buy a scene again."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", type=Path, help=f"a CSV file with {', '.join(COLUMNS)}")
    parser.add_argument("folder", type=Path, help="the folder to write to")
    parser.add_argument("--name", default="film", help="for show and redo (default: film)")
    parser.add_argument("--max-usd", type=float, help="the most that this run may spend")
    parser.add_argument("--dry-run", action="store_true", help="print what it would buy")
    options = parser.parse_args()

    try:
        scenes = read_scenes(options.scenes)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {options.scenes}: {error}.")
    api_key = os.environ.get("SUME_API_KEY", "").strip() or sys.exit("Set SUME_API_KEY.")
    api = os.environ.get("SUME_API_BASE_URL") or "https://api.sume.com"
    client = httpx.AsyncClient(
        base_url=api.rstrip("/").removesuffix("/v1"), headers={"x-api-key": api_key}
    )
    sume_transport.enable(client)

    with sume_transport.replay(options.name, max_usd=options.max_usd, dry_run=options.dry_run):
        if not asyncio.run(shoot_all(client, scenes, options.folder)):
            sys.exit(1)
    if not options.dry_run:
        playlist = options.folder / "film.m3u"
        playlist.write_text("".join(f"{scene.name}.mp4\n" for scene in scenes), encoding="utf-8")
        print(f"Saved {len(scenes)} scenes. Play {playlist}.")


if __name__ == "__main__":
    main()
