"""Prints the package's `copyright` file, from the licence files of the crates in the two programs."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

LICENCE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)
OPENING_COMMENT = re.compile(r"(//(?!!).*\n)+|/\*[\s\S]*?\*/")
INTRODUCTION = """\
Leveret states no licence of its own. It is built with Rust's standard library, whose notices are in
copyright-rust.html, and with the crates below, unchanged. Each is listed with its licence, the place of its
source, and the numbers of its own licence files. Those follow the list, each text once.
"""


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], encoding="utf-8")


def linked_crates() -> list[dict[str, Any]]:
    tree = "tree -p leveret -p leveret-loadgen --edges normal,no-proc-macro --prefix none"
    linked = {tuple(line.split()[:2]) for line in cargo(*tree.split()).splitlines()}
    crates = json.loads(cargo("metadata", "--format-version=1", "--filter-platform=host-tuple"))["packages"]
    return [it for it in crates if it["source"] and (it["name"], f"v{it['version']}") in linked]


def notices(folder: Path) -> list[str]:
    """Those in subfolders too, which are for code that the crate took from others."""
    files = [it for it in sorted(folder.rglob("*")) if it.is_file() and LICENCE_FILE.search(it.name)]
    if files:
        return [it.read_text("utf-8") for it in files]
    comment = OPENING_COMMENT.match((folder / "src/lib.rs").read_text("utf-8"))
    if not comment or not LICENCE_FILE.search(comment[0]):
        sys.exit(f"{folder} has no licence file and no notice")
    return [f"The crate has no licence file. Its source begins with this notice:\n\n{comment[0]}"]


def source(crate: dict[str, Any], folder: Path) -> str:
    if not crate["repository"]:
        sys.exit(f"{folder} does not say where its source is")
    record = folder / ".cargo_vcs_info.json"
    commit = json.loads(record.read_bytes()).get("git", {}).get("sha1") if record.exists() else None
    return str(crate["repository"]) + (f", commit {commit}" if commit else "")


def main() -> None:
    parts = [INTRODUCTION]
    # By their words, since many differ only in their spacing.
    texts: dict[str, tuple[int, str]] = {}
    for crate in linked_crates():
        folder = Path(crate["manifest_path"]).parent
        numbers = {texts.setdefault("".join(it.split()), (len(texts) + 1, it))[0] for it in notices(folder)}
        parts.append(
            f"{crate['name']} {crate['version']}: {crate['license']}\n"
            f"  Source: {source(crate, folder)}\n"
            f"  Texts: {', '.join(map(str, sorted(numbers)))}\n"
        )
    parts += [f"======== Text {number} ========\n\n{text.rstrip()}\n" for number, text in texts.values()]
    sys.stdout.buffer.write("\n".join(parts).encode())


if __name__ == "__main__":
    main()
