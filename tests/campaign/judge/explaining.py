"""What led to a wrong version. In CI, the output is all that is left of a campaign."""

import json
import zlib

_VERSIONS = 6


def explain(replay, folder, noted_commits):
    last, lines = len(replay.positions) - 1, []
    noted = [line.split() for line in noted_commits.read_text().splitlines()]
    for version in range(max(0, last + 1 - _VERSIONS), last + 1):
        path = folder / f"_delta_log/{version:020}.json"
        first, *actions = map(json.loads, path.read_text().splitlines())
        name = f"/{folder.name}/_delta_log/{path.name}"
        others = {int(crc) for at, crc in noted if at.endswith(name)}
        others.discard(zlib.crc32(path.read_bytes()))
        files = [(kind, a[kind]["path"]) for a in actions for kind in a.keys() & {"add", "remove"}]
        lines += [
            f"Version {version}: {first}",
            f"    Other commits that the store took under this name: {len(others)}",
            f"    Files: {files[:20]}",
        ]
        for cell, positions in replay.positions[version].items():
            applied = [
                n for n, cells in replay.applied.items() if cells.get(cell, [None])[0] == version
            ]
            lines.append(f"    From hash {cell}, the model applied {applied[:20]}: {positions}")
    return "\n".join(lines)
