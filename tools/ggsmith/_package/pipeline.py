"""Stage, build, audit, pack."""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .._audit.binary import UnreadableError
from .._errors import Error
from .._toolchain import archives
from .._toolchain.building import runner
from .._toolchain.building.job import WORK, Job
from .._toolchain.building.toolchain import Toolchain
from .._toolchain.errors import StepError, warn
from .._toolchain.patching import staging
from .._toolchain.patching.errors import printable
from .._toolchain.patching.manifest import Manifest
from . import checks, contents, release


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    (out / WORK).mkdir(parents=True, exist_ok=True)
    with (out / WORK / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another `ggsmith build` is using {out}. Wait for it, or give another --build-dir.") from None
        yield


def _stage(manifest: Manifest, out: Path, outputs: Sequence[Path]) -> dict[str, Path]:
    staged = staging.stage(list(manifest.sources.values()), out / "staged", outputs)
    for warning in (warning for each in staged for warning in each.warnings):
        warn(printable(warning))
    return {each.tree.name: each.tree for each in staged}


def build(
    manifest: Manifest,
    *,
    is_release: bool,
    variants: Sequence[str] | None,
    target: str | None,
    ccache: bool,
    processes: int | None,
    verbose: bool,
    build_dir: Path | None,
    dist_dir: Path,
) -> None:
    if not (recipe := manifest.build):
        raise Error(f"{manifest.path} has no [build] table. Add one with `system` and `programs`.")
    tools = Toolchain(target, ccache)
    chosen = runner.choose_variants(
        variants or recipe.variants, tools.system.arch, "--variants" if variants else recipe.where
    )
    out = build_dir or Path("build", tools.system.name if target else "")
    try:
        archives.timestamp()  # a bad one is refused before the build
        with _alone_in(out):
            trees = _stage(manifest, out, [build_dir or Path("build"), dist_dir])
            jobs = [Job(recipe, variant, tools, trees, out) for variant in chosen]
            runner.run(jobs, out, processes, verbose)
            built = {job: contents.collect(job) for job in jobs}
            reports = checks.check_variants({job: built[job].binaries for job in jobs})
            for job in jobs:
                print(printable(f"{job.variant.name} passes the audit: {', '.join(map(str, built[job].binaries))}"))
            if is_release:
                release.release(manifest, trees, built, reports, dist_dir)
    except (StepError, UnreadableError) as error:
        raise Error(str(error)) from None
