import json

from ggsmith._toolchain import provenance, sbom
from ggsmith._toolchain.patching.manifest import Source
from tests.support.repositories import Repository, write_files


def test_a_checkout_is_dirty_by_any_change_but_its_outputs(tmp_path):
    commit = Repository(tmp_path).commit({"part/a.c": "one", "b.c": "two", ".gitignore": "build"})
    write_files(tmp_path, {"build/a.o": "", "part/out/package": ""})

    def record():
        return provenance.checkout_record(tmp_path / "part", [tmp_path / "part/out", tmp_path.parent])

    assert record() == {"commit": commit, "dirty": False}
    for name in ("part/new.c", "b.c"):
        (tmp_path / "part/new.c").unlink(missing_ok=True)
        write_files(tmp_path, {name: "changed"})
        assert record() == {"commit": commit, "dirty": True}


def test_a_folder_that_git_does_not_track_has_no_commit(tmp_path):
    Repository(tmp_path / "other").commit({"a.c": ""})
    (tmp_path / "other/unpacked").mkdir()
    for folder in (tmp_path, tmp_path / "other/unpacked"):
        assert provenance.checkout_record(folder) == {"commit": None, "dirty": None}


def test_the_bill_has_each_pin_and_patch_and_no_password(tmp_path):
    (patch := tmp_path / "empty.patch").touch()
    source = Source("engine", "https://me:secret@example.invalid/engine.git", "a" * 40, (patch,))
    components = sbom.of_sources({"engine": provenance.source_record(source, tmp_path)})
    bill = json.loads(sbom.document("mine", sbom.product("mine", "1", {}), list(components)))
    _, pinned, applied = bill["packages"]
    assert pinned["downloadLocation"] == f"git+https://example.invalid/engine.git@{'a' * 40}"
    assert applied["checksums"][0]["checksumValue"].startswith("e3b0c442")  # of no bytes
    assert [tuple(each.values()) for each in bill["relationships"][1:]] == [
        ("SPDXRef-0", "GENERATED_FROM", pinned["SPDXID"]),
        (applied["SPDXID"], "PATCH_APPLIED", "SPDXRef-0"),
    ]
