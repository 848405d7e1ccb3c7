"""Small and read-only disks, in a mount namespace that lasts only while a process holds it."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from hosts import hold_namespace, needing_root

PAGE = 4096


@dataclass
class Disks:
    """Only the processes that `command` starts see them."""

    pid: int

    def command(self, *words):
        return ["nsenter", f"--target={self.pid}", "--mount", *map(str, words)]

    def run(self, *words):
        subprocess.run(self.command(*words), check=True, capture_output=True)

    def inside(self, path):
        return Path(f"/proc/{self.pid}/root{path}")

    @contextmanager
    def small(self, folder, free_bytes):
        """Moves a folder to a disk with so much room left, and back afterwards."""
        used = sum(-(-path.stat().st_size // PAGE) for path in folder.rglob("*") if path.is_file())
        size = f"size={used * PAGE + free_bytes}"
        self.run("mount", "-t", "tmpfs", "-o", size, "small", folder)
        shutil.copytree(folder, self.inside(folder), dirs_exist_ok=True)
        yield
        for entry in folder.iterdir():  # The folder itself is the mount's.
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree(self.inside(folder), folder, dirs_exist_ok=True)

    def fill(self, folder):
        """Takes the rest of a small disk."""
        free = shutil.disk_usage(self.inside(folder)).free
        assert free <= 1 << 24, f"{folder} is not on a small disk"
        (self.inside(folder) / "ballast").write_bytes(bytes(free))

    def make_read_only(self, folder):
        """Permissions would not stop root."""
        self.run("mount", "--bind", "-o", "ro", folder, folder)


@contextmanager
def own_disks(folder):
    """Raises OSError where nothing can be mounted on the folder."""
    with ExitStack() as stack:
        with needing_root():
            disks = Disks(hold_namespace(stack, "--mount"))
            disks.run("mount", "-t", "tmpfs", "trial", folder)
            disks.run("umount", folder)
        yield disks
