"""Folders, archives and static libraries, as the usual tools make them, and as they should not be."""

import gzip
import io
import json
import random
import shutil
import struct
import tarfile
import zipfile

import pytest
import zstandard

import ggsmith
from tests.support.commands import find_tool, output_of
from tests.support.in_process import in_process
from tests.support.repositories import snapshot
from tests.tools.ggsmith.audit.planting import ZIG, culprits, planted

BMI2 = planted("pdep %eax, %ebx, %ecx")
SMALL = "-Wl,-z,noseparate-code,-z,norelro"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """bin/app loads lib/libmiddle.so, which loads lib/libdeep.so.1, a link to the one file that is at fault."""
    top = tmp_path_factory.mktemp("made") / "pkg"
    for folder in ("bin", "lib", "share"):
        (top / folder).mkdir(parents=True)

    def link(output, source, *flags):
        output_of("cc", "-O2", "-fPIC", "-xc", "-", "-xnone", *flags, SMALL, "-o", output, input=source, cwd=top)

    link("lib/libdeep.so.1.0", BMI2, "-shared", "-Wl,-soname,libdeep.so.1")
    (top / "lib/libdeep.so.1").symlink_to("libdeep.so.1.0")
    middle = "int caller(void); int middle(void) { return caller(); }"
    link("lib/libmiddle.so", middle, "-shared", "lib/libdeep.so.1")
    for name, tags in (("app", "disable"), ("../../broken", "enable")):  # DT_RUNPATH serves only the file that has it
        run_path = f"-Wl,--{tags}-new-dtags,-rpath,$ORIGIN/../lib,-rpath-link,lib"
        link(f"bin/{name}", "int middle(void); int main(void) { return middle(); }", "-Llib", "-lmiddle", run_path)
    (top / "share/app.1.gz").write_bytes(gzip.compress(b"a manual"))
    (top / "share/notes").write_text("MZ, as a text may start. " * 9)
    return top


@pytest.fixture
def package(made, tmp_path):
    return shutil.copytree(made, tmp_path / "pkg", symlinks=True)


def pack(package, name):
    output = package.parent / name
    if name.endswith(".whl"):  # which has no links
        return shutil.move(shutil.make_archive(output, "zip", package.parent, "pkg"), output)
    if name.endswith(".zst"):
        output.write_bytes(zstandard.compress(pack(package, "inner.tar").read_bytes()))
    elif name.endswith(".conda"):
        with zipfile.ZipFile(output, "w") as archive:
            archive.write(pack(package, "pkg-a.tar.zst"), "pkg-a.tar.zst")
    elif name.endswith(".deb"):
        output_of("ar", "qc", output, pack(package, "data.tar.xz"))
    else:
        with tarfile.open(output, f"w:{name.partition('.tar')[2][1:]}") as archive:
            archive.add(package, "./pkg")
    return output


def tar_of(path, **members):
    """A member is its content, or for a link its target."""
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    "name", ["a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.tar.zst", "a.whl", "a.conda", "a.deb", None]
)
def test_a_package_fails_by_its_one_bad_library(package, name):
    path = pack(package, name) if name else package
    report = ggsmith.audit(path, "sandybridge", relocatable=True, libraries="libc.so.6")
    assert all(
        fault.startswith(str(path)) and "/lib/libdeep.so.1" in fault and ": culprit uses BMI2" in fault
        for fault in report["faults"]
    )
    assert len(report["faults"]) == (2 if name == "a.whl" else 1)
    assert (report["oldest"], report["needed"], report["notes"]) == ("haswell", ["libc.so.6"], [])


def test_a_program_brings_the_libraries_that_its_run_path_leads_to(package):
    report = ggsmith.audit(package / "bin/app", "x64", exports="nothing")
    assert [file["file"] for file in report["files"]] == [
        str(package / name) for name in ("bin/app", "lib/libmiddle.so", "lib/libdeep.so.1.0")
    ]
    (fault,) = report["faults"]
    assert fault.startswith(f"{package}/lib/libdeep.so.1.0: culprit uses BMI2")
    assert report["needed"] == ["libmiddle.so", "libc.so.6"]


def test_a_shipped_library_that_the_loader_would_not_find_is_a_fault(made, package):
    shutil.copy(made.parent / "broken", package / "bin/app")
    assert "libdeep.so.1 => not found" in output_of("ldd", package / "bin/app")
    assert ggsmith.audit(package, relocatable=True)["faults"] == [
        f"{package}/lib/libmiddle.so: has no run path that leads to libdeep.so.1, which is shipped with it"
    ]


def test_several_paths_are_one_report_and_no_file_counts_twice(package):
    report = json.loads(in_process("audit", package / "lib", package / "lib/libdeep.so.1", package / "bin", "--json"))
    assert (len(report["files"]), len(report["functions"])) == (3, 1)
    assert "passes as x64" in in_process("audit", package, "--variant", "x64", "--skip", "lib/libdeep*")


def test_what_cannot_be_checked_in_a_package_is_a_fault_and_what_needs_no_check_a_note(package):
    content = (package / "bin/app").read_bytes()
    (package / "cut").write_bytes(content[:2000])
    (package / "arm").write_bytes(content[:18] + struct.pack("<H", 183) + content[20:])
    (package / "cut.tar.gz").write_bytes(pack(package, "a.tar.gz").read_bytes()[:300])
    output_of("objcopy", "--only-keep-debug", package / "bin/app", package / "app.debug")
    (package / "system").symlink_to(package.parent)
    report = ggsmith.audit(package, "haswell")
    causes = ["cut.tar.gz is damaged", "arm is for aarch64", "cut is truncated"]
    assert len(report["faults"]) == 3 and all(cause in "".join(report["faults"]) for cause in causes)
    assert len(report["notes"]) == 2 and "app.debug holds no code" in report["notes"][0]


@pytest.mark.parametrize("flags", ["qcs", "qcsT"], ids=["whole", "thin"])
def test_a_static_library_names_the_member(compile_c, tmp_path, flags):
    names = {"good.o": "int odd = 1;", "a-name-of-more-than-sixteen-letters.o": BMI2}
    for name, source in names.items():
        compile_c(source, "-c").rename(tmp_path / name)
    output_of("ar", flags, "lib.a", *names, cwd=tmp_path)
    report = ggsmith.audit(tmp_path / "lib.a", "x64")
    (function,) = report["functions"]
    assert len(report["files"]) == 2 and "a-name-of-more-than-sixteen-letters.o" in function["file"]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind"), [("x86_64-windows-gnu", "coff"), ("x86_64-macos", "darwin")])
def test_another_systems_static_library(compile_c, tmp_path, target, kind):
    compile_c(BMI2, "-c", "-target", target, "-mcpu=haswell", compiler=ZIG)
    output_of(*ZIG[:-1], "ar", f"--format={kind}", "qcs", "lib.a", "planted", cwd=tmp_path)
    assert (culprits(tmp_path / "lib.a", "x64"), culprits(tmp_path / "lib.a", "haswell")) == (["culprit"], [])


@pytest.mark.slow
def test_a_universal_file_is_judged_by_the_variants_own_part(compile_c, tmp_path):
    parts = [
        compile_c(source, "-c", f"--target={arch}-macos", compiler=[find_tool("clang")]).read_bytes()
        for source, arch in ((BMI2, "x86_64"), (planted("nop"), "arm64"))
    ]
    rows = [(0x01000007, 3, 48, len(parts[0]), 0), (0x0100000C, 0, 48 + len(parts[0]), len(parts[1]), 0)]
    (file := tmp_path / "both").write_bytes(struct.pack(">12I", 0xCAFEBABE, 2, *rows[0], *rows[1]) + b"".join(parts))
    assert culprits(file, "x64") == ["culprit"] and ggsmith.audit(file, "neon")["faults"] == []
    assert in_process("audit", file).endswith("runs on haswell (x86-64-v3) and neon\n")


def test_an_archives_paths_and_links_never_reach_the_disk(package, tmp_path, monkeypatch):
    app = (package / "bin/app").read_bytes()
    members = {"bin/app": app, "lib": str(package / "lib"), "lib/new": b"x", "loop": "loop", "../escaped": app}
    archive = tar_of(tmp_path / "a.tar.gz", **members, **{f"{tmp_path}/absolute": app})
    monkeypatch.chdir(package)
    before = snapshot(tmp_path)
    report = ggsmith.audit(archive, "x64")
    assert snapshot(tmp_path) == before and report["functions"] == [] and "libmiddle.so" in report["needed"]
    assert [fault.endswith("whose path leads out of it.") for fault in report["faults"]] == [True, True]

    output_of("ar", "qcT", tmp_path / "thin.a", package / "lib/libdeep.so.1.0")
    with pytest.raises(ggsmith.Error, match="only named in a thin archive"):
        ggsmith.audit(tar_of(archive, **{"thin.a": (tmp_path / "thin.a").read_bytes()}))


def test_links_that_go_round_in_a_circle_end(package, tmp_path):
    archive = tar_of(tmp_path / "a.tar.gz", **{"bin/app": (package / "bin/app").read_bytes(), "lib": "lib/x"})
    assert ggsmith.audit(archive)["files"][0]["loads"] == {}


def test_an_archive_that_grows_or_nests_past_the_limits_is_refused(package, tmp_path):
    header = tarfile.TarInfo("large")
    for size, head, cause in (
        (1 << 30, b"\x7fELF", "200 times"),
        (1 << 30, b"text", "200 times"),
        (5 << 30, b"\x7fELF", "4 GiB"),
    ):
        header.size = size
        start = zstandard.compress(header.tobuf() + head)
        (tmp_path / "a.tar.zst").write_bytes(start + zstandard.compress(bytes(1 << 20)) * 1024)
        with pytest.raises(ggsmith.Error, match=cause):
            ggsmith.audit(tmp_path / "a.tar.zst")

    archive = pack(package, "a.tar.gz")
    for _ in range(4):
        assert ggsmith.audit(archive)["oldest"] == "haswell"
        tar_of(archive, **{"a.tar.gz": archive.read_bytes()})
    with pytest.raises(ggsmith.Error, match="nested more than 4 deep"):
        ggsmith.audit(archive)


def test_a_damaged_header_does_not_hide_the_rest_of_a_tar(package):
    content = (archive := pack(package, "a.tar")).read_bytes()
    archive.write_bytes(content.replace(b"./pkg/lib/libdeep.so.1.0", b"./pkg/lib/libdeep.so.1.1"))
    with pytest.raises(ggsmith.Error, match="damaged"):
        ggsmith.audit(archive, "x64")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.whl", "a.conda", "a.deb"])
def test_a_damaged_archive_gives_a_report_or_a_refusal(package, name):
    archive, generator, refused = pack(package, name), random.Random(5), 0
    original = archive.read_bytes()
    for _ in range(40):
        content = bytearray(original)
        for _ in range(3):
            content[generator.choice([1, -1]) * generator.randrange(700)] = generator.randrange(256)
        archive.write_bytes(content[: generator.choice([None, None, generator.randrange(len(content))])])
        try:
            json.dumps(ggsmith.audit(archive, "x64"))
        except ggsmith.Error:
            refused += 1
    assert refused > 10
