"""Faults of the disks: power cuts, full disks and damaged caches."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from campaign.faults.kinds import fault
from campaign.faults.processes import holders
from campaign.site.host import without_power


def _cut_power_of_lake(scene, more_hosts=(), meanwhile=lambda: None):
    with scene.cluster.lake.without_power([*scene.cluster.parts.values(), *more_hosts]):
        meanwhile()
        scene.load.watch.after_power_cut()


@fault("cut the power of a part", 3)
def cut_power_of_a_part(scene):
    with without_power([scene.chance.choice(scene.cluster.serving)]):
        pass


@fault("cut the power of the lake and all parts", needs="disk")
def cut_power_of_the_lake(scene):
    scene.load.await_push()
    _cut_power_of_lake(scene, scene.chance.choice([[], scene.cluster.redis.hosts]))


@fault("cut the power before a commit's name is synced", needs="disk")
def cut_power_before_a_sync(scene):
    """ext4 would let the sync of any other file save the name too, but nothing promises that."""
    control = scene.cluster.site.control
    (synced := control / "synced").mkdir()
    (control / "orders" / "hold a sync").touch()
    scene.load.wait((held := control / "held").exists, "a commit to be held")
    scene.load.pause(scene.chance.uniform(0, 1))

    def lose_the_name():
        log, first = (commit := Path(held.read_text())).parent, commit.name
        if all(each.name.split()[1] < first for each in synced.glob(f"{log.parent.name} *")):
            for lost in (each for each in log.glob("0*") if each.name[:20] >= first[:20]):
                lost.unlink()
        held.unlink()
        shutil.rmtree(synced)

    _cut_power_of_lake(scene, meanwhile=lose_the_name)


@fault("fill a part's disk", 2, is_lasting=True)
def fill_a_parts_disk(scene):
    """The caches go first, so that a worker has to write them again."""
    host = scene.chance.choice(scene.cluster.serving)
    for folder in host.disk.path.glob(".headrace/group*/index"):
        shutil.rmtree(folder, ignore_errors=True)
    with host.disk.full():
        yield


@fault("fill the lake's disk", 2, needs="disk", is_lasting=True)
def fill_the_lake(scene):
    def has_failed():
        fill()
        return "No space left" in str(scene.cluster.status())

    with scene.cluster.lake.disk.full() as fill:
        scene.load.wait(has_failed, "a write to fail")
        yield


def _flip_bits(chance, file, size):
    for at in chance.choices(range(size), k=1 + size // 500):
        os.pwrite(file, bytes([os.pread(file, 1, at)[0] ^ 1 << chance.randrange(8)]), at)


def _zero_a_stretch(chance, file, size):
    os.pwrite(file, bytes(size // 4), chance.randint(size // 8, size // 4))


def _cut_short(chance, file, size):
    os.ftruncate(file, chance.randrange(size))


def _damage(chance, files, how, *, keeps_times):
    for path in files:
        with suppress(FileNotFoundError), path.open("r+b") as file:
            if (before := os.fstat(file.fileno())).st_size:
                how(chance, file.fileno(), before.st_size)
            if keeps_times:
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _caches(scene):
    """Return a worker that serves a group, and its indexes, patch cache and digests."""

    def find():
        hosts = holders(scene, "group")
        found = {host: [*host.disk.path.glob(".headrace/group*/index/*/*/*.*")] for host in hosts}
        return [(host, files) for host, files in found.items() if files]

    return scene.chance.choice(scene.load.wait(find, "a cache"))


def _damage_at_rest(scene, how, bytes_min=0):
    """As a disk does it, which leaves the files' times alone."""
    host, _ = _caches(scene)
    with host.off():
        files = host.disk.path.glob(".headrace/group*/index/*/*/*.*")
        files = [file for file in files if file.stat().st_size >= bytes_min]
        _damage(scene.chance, files, how, keeps_times=True)


@fault("damage caches that are in use", 3)
def damage_caches_in_use(scene):
    how = scene.chance.choice([_flip_bits, _zero_a_stretch, _cut_short])
    _damage(scene.chance, _caches(scene)[1], how, keeps_times=False)


@fault("flip bits in caches at rest")
def flip_bits_at_rest(scene):
    _damage_at_rest(scene, _flip_bits)


@fault("zero parts of caches at rest", needs="large")
def zero_at_rest(scene):
    """In a large file the stretch misses the footer, so nothing but a checksum shows it."""
    _damage_at_rest(scene, _zero_a_stretch, 64 << 10)
