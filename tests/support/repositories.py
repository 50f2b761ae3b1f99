"""Small git repositories, and patches as git itself writes them."""

from .commands import find_tool, output_of


def write_files(folder, files):
    """None removes a file."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_bytes(text.encode())


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.git("init", "--initial-branch=main")

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return output_of(find_tool("git"), *identity, *words, cwd=self.folder, encoding=None, errors=None).decode()

    def commit(self, files):
        write_files(self.folder, files)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", "Change some files")
        return self.git("rev-parse", "HEAD").strip()

    def diff(self, *steps, command=("diff", "HEAD~")):
        """The patch of the last of these commits, none of which stays."""
        for files in steps:
            self.commit(files)
        patch = self.git(*command)
        self.git("reset", "--hard", f"HEAD~{len(steps)}")
        return patch
