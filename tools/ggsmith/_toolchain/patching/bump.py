"""Tries a new pin for a source in scratch trees, and moves the pin."""

import functools
import glob
import re
import shutil
import sys
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from pathlib import Path

from ..._errors import Error
from ..building import runner
from . import functions, history, series, staging, usage
from .git import Mirror
from .manifest import Manifest, Source, move_pin
from .review import Checked, Gap, Review
from .series import Outcome
from .syntax import CXX, C, Checker, compiler_words
from .trees import Project, Tree, normalized
from .usage import Comparison, Unit


def _used_by(manifest: Manifest, source: Source) -> list[Path]:
    files = set()
    for pattern in source.used_by:
        names = glob.glob(pattern, root_dir=manifest.path.parent, recursive=True)  # noqa: PTH207 (it may be absolute)
        if not (found := {path for name in names if (path := manifest.path.parent / name).is_file()}):
            raise Error(f"{manifest.path}: used_by's {pattern!r} matches no file. Paths start from that folder.")
        files |= found
    return sorted(map(normalized, files))


def _is_code(name: str) -> bool:
    return name.endswith((*usage.SOURCE_SUFFIXES, *functions.HEADER_SUFFIXES, *usage.OTHER_CODE_SUFFIXES))


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(text, file=sys.stderr)


class _Trial:
    """The source at the old pin, at the new one, and at any commit between them."""

    def __init__(self, manifest: Manifest, source: Source, rev: str, scratch: Path) -> None:
        self._manifest, self._source, self._scratch = manifest, source, scratch
        self._used_by = _used_by(manifest, source)
        self._outputs = {(manifest.path.parent / name).resolve() for name in ("build", "dist")}
        overlays = staging.overlay_files(source, self._outputs)
        self._overlays = {place.as_posix(): normalized(file) for place, file in overlays.items()}
        self._mirror = Mirror(source.location, scratch)
        self._old_rev, self._new_rev = self._mirror.resolve(str(source.rev)), self._mirror.resolve(rev)

        self._at_old: dict[Path, Outcome] = {}
        self._old, outcomes = self._stage(self._old_rev, "old", source.patches)
        self._at_old = {outcome.patch: outcome for outcome in outcomes}
        self._new, self._outcomes = self._stage(self._new_rev, "new", source.patches)
        self._lost_patches = [each.patch for each in self._outcomes if each.breaks and not each.refreshed]
        if self._lost_patches:  # both sides get the same patches, so that what a broken one adds is not lost twice
            kept = tuple(patch for patch in source.patches if patch not in self._lost_patches)
            self._old = self._stage(self._old_rev, "old", kept)[0]
        for folder in source.check_includes:
            if not (self._old.root / folder).is_dir() and not (self._new.root / folder).is_dir():
                raise Error(
                    f"{manifest.path}: check_includes has {folder!r}, which is no folder of {source.name}. Correct it."
                )

        names = {source.name, re.split(r"[/:]", str(source.location).rstrip("/"))[-1].removesuffix(".git")}
        project = Project(manifest.path.parent, self._used_by, source.check_flags, names, self._old)
        self._checker = Checker(source, project, manifest.path.parent, scratch)
        self._comparisons: list[Comparison] = []

    def _stage(self, commit: str, name: str, patches: tuple[Path, ...]) -> tuple[Tree, list[Outcome]]:
        root = self._scratch / name
        (self._mirror.switch if root.exists() else self._mirror.check_out)(commit, root)
        staging.lay_over(self._source, root, self._outputs)
        moves = self._mirror.moves(self._old_rev, commit)
        earlier = self._at_old if commit != self._old_rev else {}
        outcomes = series.apply(patches, root, staging.folder_name(self._source), moves, earlier)
        return Tree(root, self._overlays, moves), outcomes

    @functools.cached_property
    def _unpatched(self) -> Tree:
        return self._stage(self._new_rev, "unpatched", ())[0]

    def _units(self) -> list[Unit]:
        shown, laid_over = self._checker.shown, set(self._overlays.values())
        units = [Unit(shown(file), file) for file in self._used_by if file not in laid_over]
        for place, file in self._overlays.items():
            if _is_code(place) or file in self._used_by:
                units.append(Unit(shown(file), place))
        outcomes = (each for each in (*self._at_old.values(), *self._outcomes) if each.patch not in self._lost_patches)
        patched = {name for outcome in outcomes for name, file in outcome.after.items() if file and _is_code(name)}
        units += [Unit(place, place, is_users=False) for place in sorted(patched - self._overlays.keys())]
        return units

    def _compile(self, review: Review) -> None:
        units = self._units()
        lacking = [unit for unit in units if not unit.path_in(self._old).is_file()]
        review.gaps += [Gap(unit.name, "the old pin does not have it", unit.is_users) for unit in lacking]
        units = [unit for unit in units if unit not in lacking]
        has_compilers = all(shutil.which((*compiler_words(each), name)[0]) for each, name in ((C, "cc"), (CXX, "c++")))
        if not has_compilers and not any(unit.is_users for unit in units):  # patches alone need only git
            review.gaps += [Gap(unit.name, "it takes a C and a C++ compiler") for unit in units]
            return
        _progress("Compiling at both pins")
        baselines, others = usage.baselines(units, self._old, self._checker)
        afters = usage.side_by_side(lambda baseline: baseline.compile_at(self._new, self._checker), baselines)
        for baseline, after in zip(baselines, afters, strict=True):
            unit = baseline.unit
            if not after:
                review.gaps.append(Gap(unit.name, "the new pin does not have it", unit.is_users))
                continue
            unpatched = (
                baseline.compile_at(self._unpatched, self._checker) if after.errors and not unit.is_users else None
            )
            self._comparisons.append(comparison := Comparison(baseline, after, unpatched))
            compiler = self._checker.compiler(after.dialect.language).description.replace(":", "", 1)
            review.checked.append(Checked(unit.name, after.dialect.language, after.dialect.standard, compiler))
            review.errors += comparison.breaks
            review.warnings += comparison.warnings
            review.functions |= functions.behind(comparison.breaks, baseline.compilation, after, self._new)
            review.gaps += [Gap(unit.name, reason, unit.is_users) for reason in comparison.gaps()]
        review.errors, review.warnings = list(dict.fromkeys(review.errors)), list(dict.fromkeys(review.warnings))
        review.gaps += [Gap(unit.name, "it is not a C or C++ source or header", unit.is_users) for unit in others]

    def _breaks_at(self, commit: str, wanted: set[Hashable]) -> set[Hashable]:
        _progress(f"Looking for the commit behind each break: {commit[:12]}")
        tree, outcomes = self._stage(commit, "between", self._source.patches)
        found: set[Hashable] = {
            each.patch for each in outcomes if each.breaks and not (each.refreshed and each.patch in self._lost_patches)
        }
        needed = [each.baseline for each in self._comparisons if wanted & {error.identity for error in each.breaks}]
        for compilation in usage.side_by_side(lambda baseline: baseline.compile_at(tree, self._checker), needed):
            found |= {error.identity for error in compilation.errors} if compilation else set()
        return found & wanted

    def _blame(self, review: Review) -> None:
        breaks: set[Hashable] = {error.identity for error in review.errors}
        for outcome in review.broken_patches:
            if self._at_old[outcome.patch].breaks:
                review.gaps.append(Gap(str(outcome.patch), "it does not apply at the old pin either"))
            else:
                breaks.add(outcome.patch)
        try:
            review.commits = history.culprits(self._mirror, self._old_rev, self._new_rev, breaks, self._breaks_at)
        except Error as error:  # the verdict stands without it
            review.gaps.append(Gap(None, f"which commit is behind each break: {error}"))

    def _build(self, review: Review) -> None:
        assert self._manifest.build
        others = [source for source in self._manifest.sources.values() if source.name != self._source.name]
        trees = {staged.tree.name: staged.tree for staged in staging.stage(others, self._scratch / "others")}
        trees[self._source.name] = self._new.root
        review.built = True
        review.build_error = runner.try_build(self._manifest.build, trees, self._scratch / "build")

    def _general_gaps(self, review: Review) -> Iterator[Gap]:
        for place in sorted(self._overlays.keys() & self._mirror.changed(self._old_rev, self._new_rev)):
            yield Gap(self._checker.shown(self._overlays[place]), f"it hides upstream's changes to {place}", True)
        standards = [tree.cxx_standard(None) for tree in (self._old, self._new)]
        if (
            0 < standards[0] < standards[1]
            and any(each.language == CXX for each in review.checked)
            and not review.built
        ):
            yield Gap(None, f"whether your build uses C++{standards[1]}, which upstream now asks for")
        if self._lost_patches and review.checked:
            yield Gap(None, "code that needs a patch which breaks: both pins were compiled without it")
        if not self._source.used_by and not self._overlays:
            yield Gap(None, f"your own code, since {self._source.name} has no used_by and no overlay")
        if review.built:
            yield Gap(None, "the other variants, and behaviour")
        else:
            offer = ". --build builds one variant" * bool(self._manifest.build and not self._lost_patches)
            yield Gap(None, f"code that an #if leaves out, linking, build scripts and behaviour{offer}")

    def review(self, refresh: bool, build: bool) -> Review:
        review = Review(self._source.name, self._old_rev, self._new_rev, self._outcomes, refresh)
        self._compile(review)
        self._blame(review)
        if build and self._lost_patches:
            review.gaps.append(Gap(None, "the build, which needs every patch"))
        elif build:
            self._build(review)
        review.gaps += self._general_gaps(review)
        return review


def try_pin(manifest: Manifest, source: Source, rev: str, *, refresh: bool = False, build: bool = False) -> Review:
    if not source.rev:
        raise Error(f"{manifest.path}: {source.name} is a `path`, which has no pin. Give it `git` and `rev` instead.")
    if build and not manifest.build:
        raise Error(f"{manifest.path} has no [build] table, so nothing can be built. Add one, or leave out --build.")
    with tempfile.TemporaryDirectory() as folder:
        return _Trial(manifest, source, rev, Path(folder).resolve()).review(refresh, build)


def write(manifest: Manifest, source: Source, review: Review) -> list[Path]:
    """Moves the pin, and returns the patches that were refreshed with it."""
    drifted = {each.patch: each.refreshed for each in review.patches if each.refreshed and review.refreshing}
    for other in manifest.sources.values():
        shared = [patch for patch in drifted if other is not source and any(map(patch.samefile, other.patches))]
        if shared:
            raise Error(f"{shared[0]} is also a patch of {other.name}, whose pin stays. Give each source its own copy.")
    with ExitStack() as stack:
        copies = {}
        for patch, content in drifted.items():
            real = patch.resolve()
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=real.parent, prefix=".partial-"))
            copies[real] = Path(folder, real.name)
            copies[real].write_bytes(content)
            shutil.copymode(real, copies[real])
        move_pin(manifest, source, review.new_rev)
        for real, copy in copies.items():
            copy.replace(real)
    return list(drifted)
