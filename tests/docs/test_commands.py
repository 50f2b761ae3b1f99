"""Every command in the manual runs as it is printed, in a folder where tiny files have the names that it uses.

A synopsis runs without its optional parts. A command that would take long gets a few more flags at its end.
"""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import transformers

import ggsmith
from tests.convert.towers.test_layouts import as_original
from tests.docs.manual import COMMANDS
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.callers import save_caller
from tests.support.commands import CHECKOUT, GGSMITH, SHARED_OPTIONS, copy_checkout, output_of, run
from tests.support.consumer import write_example
from tests.support.encoders import save_bare
from tests.support.families import save_family
from tests.support.gpus import ggsmith_in, gpu_options
from tests.support.hub_caches import cache_repository, go_offline
from tests.support.in_process import in_process
from tests.support.judges import stock_tool
from tests.support.localai import backend
from tests.support.marks import slow
from tests.support.projects import BUILD_FILES, Maintainer
from tests.support.repositories import Repository, snapshot, write_files
from tests.support.servers import serving, user
from tests.support.vision import picture

# The first pattern that a command starts with says which test runs it.
KINDS = {
    "the suite itself": r"tests/run",
    "pip": r"(SCONSFLAGS=\S+ )?pip install ",
    "server": r"ggsmith serve ",
    "back end": r"ggsmith backend\b",
    "gpu": r"ggsmith .* -ngl ",
    "cluster": r"dask |ggsmith .* --scheduler ",
    "bench": r"ggsmith bench |/usr/bin/time .* ggsmith-bench ",
    "prepare": r"python prepare\.py|ggsmith (prepare|bump)\b",
    "project": r"ggsmith build\b|tar -xf dist/|(GGSMITH_VARIANT=\S+ )?my-server-\S+/bin/",
    "ggsmith": r"ggsmith ",
    "benchmark": r"(\.venv/bin/)?python -m tools\.bench\.",
    "planned build": r"scons .*(release|localai|cuda=|sycl=|debug=)",
    "build": r"scons\b",
    "pkg-config": r"export PKG_CONFIG_PATH=|cc .*pkg-config",
    "cc": r"cc ",
    "demo": r"tools/demo",
    "offline gpu": r"tools/try-gpu",
}


def kind_of(line):
    return next((kind for kind, pattern in KINDS.items() if re.match(pattern, line)), None)


def concrete(line):
    """Without a comment, optional parts and `...`, and with the first of each choice."""
    line = re.sub(r" +# .*| \[[^]]*\](\.\.\.)?|(?<=\w)\.\.\.(?= )", "", line)
    return re.sub(r"\((-[^|]*) \|[^)]*\)", r"\1", line)


def lines_of(kind):
    lines = list(dict.fromkeys(concrete(command.line) for command in COMMANDS if kind_of(command.line) == kind))
    assert lines, f"the manual has no command of the kind {kind}"
    return lines


def shell(line, **options):
    return output_of("bash", "-ec", line, **options)


def words_of(line):
    return shell(rf"printf '%s\0' {line}").split("\0")[:-1]


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """A tiny checkpoint for each hub id, with its file beside it."""
    home, classifier = tmp_path_factory.mktemp("encoders"), transformers.AutoModelForSequenceClassification
    folders = {
        "sentence-transformers/all-MiniLM-L6-v2": save_bare(home / "minilm", "bert"),
        "cross-encoder/ms-marco-MiniLM-L6-v2": save_bare(home / "reranker", "bert", classifier, num_labels=1),
    }
    for each in folders.values():
        ggsmith.convert(each, each.with_suffix(".gguf"), type="f16")
    return folders


@pytest.fixture(scope="module")
def hub(tiny, vision_model, encoders, tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    for repository, source in encoders.items():
        cache_repository(cache, repository, main=source)
    for size in ("135M", "1.7B"):
        cache_repository(cache, f"HuggingFaceTB/SmolLM2-{size}-Instruct", main=tiny)
    cache_repository(cache, "HuggingFaceTB/SmolVLM-256M-Instruct", main=vision_model("smolvlm").folder)
    return cache


@pytest.fixture
def folder(hub, tiny, tiny_as, texts, vision_model, encoders, build, tmp_path, monkeypatch):
    vision = vision_model("smolvlm")
    files = dict.fromkeys(["smol.gguf", "GGUF", "IN", "MODEL.gguf"], tiny_as("f16"))
    files |= {f"FOLDER/any/{name}.gguf": tiny_as(name) for name in ("q3_k_m", "q4_0", "q4_k_m")}
    files |= {"smolvlm.gguf": vision.text, "mmproj-smolvlm.gguf": vision.mmproj, "FILE": build / "bin/ggsmith-run"}
    files |= {"sample.txt": texts[0], "CALIBRATIONFILE": texts[0], "TEXTFILE": texts[1]}
    files |= {f"{each.name}.gguf": each.with_suffix(".gguf") for each in encoders.values()}
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tmp_path / name)
    shutil.copytree(tiny, tmp_path / "MODEL")
    picture(60, 40).save(tmp_path / "cat.jpg")
    go_offline(monkeypatch, hub)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{build}/bin", prepend=os.pathsep)
    return tmp_path


def test_every_command_has_a_test():
    assert [str(command) for command in COMMANDS if kind_of(command.line) is None] == []


@PEFT_WARNINGS
@pytest.mark.parametrize(
    "line", [slow(line) if re.search("--calibrate|audit|--plot", line) else line for line in lines_of("ggsmith")]
)
def test_a_ggsmith_command_prints_or_writes_something(folder, vision_model, line, monkeypatch):
    words = words_of(line.replace(" TYPE", " q4_0").replace(" NAME", " x64"))[1:]
    if words[0] == "surgery":
        shutil.rmtree("MODEL")
        as_original(vision_model("llava-clip"), folder)[0].rename("MODEL")
    if "my-adapter" in words or "tuned.gguf" in line:
        base = shutil.copytree("MODEL", folder / "models/base")
        save_trained(transformers.AutoModelForCausalLM.from_pretrained(base), folder / "my-adapter")
        ggsmith.convert("my-adapter", "tuned.gguf", adapter=True)
    if "my-model" in words:
        (folder / "my-model").symlink_to("MODEL")
        for name, text in (("chats.jsonl", "sample.txt"), ("held-out.jsonl", "TEXTFILE")):
            (folder / name).write_text(json.dumps({"messages": [user((folder / text).read_text())]}))
    (folder / "keys.json").write_text('{"general.name": "Harbour Keeper"}')
    if words[0] == "edit":  # which needs one of its optional parts
        words += ["--remove", "tokenizer.chat_template"]
    output = words[words.index("-o") + 1] if "-o" in words else None
    for name in (output, f"mmproj-{output}") if output else ():
        (folder / name).unlink(missing_ok=True)
    before = snapshot(folder)
    is_chat = words[0] == "run" and "-p" not in words
    printed = shell(line, input="Hello\n") if is_chat else in_process(*words)
    after = snapshot(folder)
    changed = [name for name in before if after[name] != before[name]]
    assert Path(output).exists() if output else printed or changed or len(after) > len(before)
    assert len(changed) == ("--in-place" in words)


@pytest.mark.parametrize("line", lines_of("bench"))
def test_bench_prints_its_table(folder, line):
    line = line.removeprefix("/usr/bin/time -f %M ")  # which is not on every system
    assert re.search(r"\| tg\d+", shell(line.replace("-d 16000", "-d 160")))


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("server"))
def test_the_server_answers(folder, line):
    with serving(*words_of(line)[2:]) as server:
        assert server.chat(user("Hello"), max_tokens=2).usage.completion_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("back end"))
def test_the_back_end_answers(folder, line):
    with backend([*words_of(line), "--addr", "127.0.0.1:0"]) as running:
        assert running.call("Health").message == b"OK"


@pytest.mark.parametrize("line", lines_of("gpu"))
def test_a_model_is_placed(gpu_build, folder, line):
    ggsmith.convert(save_family(folder / "moe", "mixtral", num_hidden_layers=11), "moe.gguf", type="f16")
    if line.startswith("ggsmith bench"):
        table = output_of(gpu_build / "bin/ggsmith-bench", *words_of(line)[2:], "-p", 0, "-n", 1, "-r", 1)
        assert table.count("| tg1 |") == 6
    else:
        assert output_of(*ggsmith_in(gpu_build), *words_of(line)[1:], "-n", 4).strip()


@pytest.mark.slow
def test_a_cluster_converts(folder, tiny, tiny_as):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    scheduler, worker, command = (
        words_of(line.replace("HEAD", "127.0.0.1").replace("8786", str(port)).replace("/shared/model", str(tiny)))
        for line in lines_of("cluster")
    )
    with contextlib.ExitStack() as stack:
        for words in ([*scheduler, f"--port={port}"], [*worker, "--host=127.0.0.1", "--no-nanny"]):
            process = stack.enter_context(subprocess.Popen([*words, "--dashboard-address=127.0.0.1:0"]))
            stack.callback(process.kill)
        in_process(*command[1:])
    assert (folder / "model.gguf").read_bytes() == tiny_as("q4_k_m").read_bytes()


SHORTER = {
    "engine": "--rounds 1 --prompt 16 --generate 2 --repetitions 2",
    "serving": "--rounds 1 --generate 2",
    "adapters": "--rounds 1 --prompt 8 --generate 2",
    "localai": "--rounds 1 --generate 2",
    "tool_calls": "--rounds 1 --generate 4 --threads 1",
    "speculation": "--rounds 1 --tokens 4",
    "conversion": "",
    "quality": "--types q4_0 --imatrix-types= --calibrated-types= --chunks 1",
    "autoround": "--types q4_0 --chunks 1",
    "calibration_memory": "--width 256 --vocab 49152",
    "images": "--rounds 1",
    "embedding": "--rounds 1 --texts 8 --types q8_0 --onnx-files",
    "scaling": "--rounds 1 --width 64 --layers 2",
    "verification": "--width 128 --layers 1 --limit-mb 4000",
    "variants": "--rounds 1 --prompt 8 --generate 2",
    "divergence": "--chunks 2",
    "load": "--shrink 16",
    "build_time": "ceilings",
}


@pytest.fixture
def peers(folder):
    """Stock llama.cpp stands in for ik_llama.cpp, whose -rtr and llama-sweep-bench it lacks. Plain rounding
    stands in for AutoRound."""
    (folder / "PATH").mkdir()
    (folder / "PATH/bin").symlink_to(stock_tool("llama-bench").parent)
    for name in ("llama-quantize", "llama-perplexity"):
        write_program(folder / "PATH" / name, f'exec PATH/bin/{name} "$@"')
    write_program(folder / "PATH/llama-bench", '[ "$1" != -rtr ] || shift 2; exec PATH/bin/llama-bench "$@"')
    write_program(folder / "PATH/llama-cli", 'exec PATH/bin/llama-completion -no-cnv "$@"')
    write_program(folder / "PATH/llama-sweep-bench", """echo '{"speed_pp": 1e0, "speed_tg": 1.0}' >&2""")
    command = [*GGSMITH, "convert"]
    plain_rounding = f'while [ "$1" != --model ]; do shift; done; exec {shlex.join(command)} "$2" --type "${{4#gguf:}}"'
    write_program(folder / "PATH/auto-round", f'{plain_rounding} -o "$6/model.gguf"')
    (folder / "PATH/convert_hf_to_gguf.py").write_text(
        f"import os, sys\nos.execv({command[0]!r}, {command} + sys.argv[1:])"
    )


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("benchmark"))
@pytest.mark.filterwarnings("ignore::RuntimeWarning:runpy")
def test_a_benchmark_prints_its_figures(peers, line, monkeypatch):
    _, _, module, *words = words_of(re.sub(r"A COMMAND THAT [A-Z ]*", "python -V", line))
    if "CALLER.gguf" in words:
        ggsmith.convert(save_caller(Path("caller")), "CALLER.gguf", type="f32")
    monkeypatch.setattr(sys, "argv", [module, *words, *SHORTER[module.rpartition(".")[2]].split()])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_module(module, run_name="__main__")
    rows = {cells[0]: cells[1] for cells in re.findall(r"^\| (.*?) \| ([\d.e+-]+) \|", output.getvalue(), re.MULTILINE)}
    assert rows, output.getvalue()
    if "--peer-types" in words:
        assert {name.split()[1][:-1] for name in rows if name.startswith("transformers ")} == {words[-1]}
    if "--peer-sweep" in words:  # whose rates are 1
        generation = f"MODEL: generation after {words[words.index('--depth') + 1]}"
        assert rows[f"{generation} / peer's"] == rows[f"{generation}, tokens/s"]


@pytest.mark.parametrize("line", lines_of("prepare"))
def test_prepare_stages_or_reviews(folder, line):
    (folder / "prepare.py").symlink_to(CHECKOUT / "prepare.py")
    upstream = Repository(folder / "upstream")
    pin = upstream.commit({"a.c": "old"})
    upstream.git("tag", "REV", upstream.commit({"a.c": "new"}))
    source = f'git = "upstream"\nrev = "{pin}"\npatches = []\n'
    write_files(folder, dict.fromkeys(["FILE", "ggsmith.toml"], f"[sources.NAME]\n{source}[sources.engine]\n{source}"))
    printed = shell(line)
    assert "Nothing breaks" in printed if "bump" in line else (folder / "build/staged/engine").is_dir()


@pytest.mark.slow
def test_the_worked_project_builds_and_its_package_runs(tmp_path, monkeypatch):
    """With the page's own manifest. The commands run in order, since each needs what those before it made."""
    rules = BUILD_FILES["cmake"]["CMakeLists.txt"]
    user = Maintainer(tmp_path, "cmake", {"CMakeLists.txt": rules.partition("file(GLOB")[0]})
    user.patch({"CMakeLists.txt": rules.replace("server/", "examples/server/")})
    manifest = re.search(r"```toml\n(.*?)```", (CHECKOUT / "docs/projects.md").read_text("utf-8"), re.DOTALL)[1]
    user.write({"ggsmith.toml": manifest.replace("URL", "upstream").replace("a full commit id", user.pin)})
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for line in lines_of("project"):
        printed = shell(line, cwd=tmp_path)
        assert "/bin/" not in line or printed.startswith("plain" if "=x64" in line else "avx")
        assert not line.startswith("ggsmith") or "passes the audit" in printed
    assert len(list(tmp_path.glob("dist/my-server-1.0-linux-*.tar.gz"))) == 2


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A checkout with the user's own patch and manifest."""
    copy = copy_checkout(tmp_path_factory.mktemp("sources"))
    patch = "Adds a note\n\n--- /dev/null\n+++ b/native/note.txt\n@@ -0,0 +1 @@\n+mine\n"
    manifest = '[sources.engine]\npath = "../native"\npatches = ["../my.patch"]\n'
    write_files(copy, {"my.patch": patch, "my/sources.toml": manifest})
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("build"))
def test_a_build_succeeds(folder, sources, line):
    options = {"SCONSFLAGS": shlex.join(SHARED_OPTIONS)}
    printed = shell(line.replace("/tmp/root", str(folder)), cwd=sources, env=options)
    results = {
        "install": folder / "usr/bin/ggsmith-run",
        "gguf": sources / "build/gguf/SmolLM2-135M-Instruct-q8_0.gguf",
        "my": sources / "build/staged/engine/note.txt",
        "scons": sources / "build/bin/ggsmith-run",
    }
    assert "variants=" in printed if "-h" in line else next(results[key] for key in results if key in line).exists()


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("planned build"))
def test_a_long_build_is_planned(folder, line):
    """tests/support/builds.py carries out their like."""
    compilers = [option for option in gpu_options() if option[0].isupper()]
    printed = shell(f"{line} -n build_dir={folder} {shlex.join(compilers)}", cwd=CHECKOUT)
    for word, sign in {"release|localai": "zig", "cuda=1": "-gencode", "sycl=1": "-fsycl", "debug=1": "-Og"}.items():
        assert bool(re.search(word, line)) == bool(re.search(rf"(?<![\w.]){sign}\b", printed)), word


@pytest.mark.parametrize("line", lines_of("pip"))
def test_what_pip_installs_is_declared(line):
    """test_packaging.py installs the package, and tests/run all its extras' packages."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    known = {".", "-e", "scons", *(f".[{extra}]" for extra in project["optional-dependencies"])}
    assert set(shlex.split(line.partition("pip install")[2])) <= known


@pytest.mark.parametrize("kind", ["cc", slow("pkg-config")])
def test_the_c_example_builds_and_runs(folder, build, kind):
    write_example(folder)
    (folder / "build").symlink_to(build)
    settings = [line for line in lines_of(kind) if line.startswith("export ")]
    for line in lines_of(kind)[len(settings) :]:
        shell("\n".join([*settings, line]), env={"ARCHIVE": build})
        program = folder / ("example" if "-o example" in line else "a.out")
        assert run(program, "GGUF").returncode == 0
        program.unlink()


def test_the_gpu_command_packs_installs_builds_and_times(gpu_build, device):
    """Its `check` stage is this suite, so that is only collected, and `sanitize` needs a GPU."""
    pack, command = lines_of("offline gpu")
    sizes = "--rounds 1 --prompt 16 --generate 2 --width 512 --layers 1 --vocab 512 --copy-mb 8 --types q4_k_m"
    settings = {"DEVICE": device, "PYTEST_OPTIONS": "--collect-only", "BENCH_OPTIONS": sizes}
    settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = shell(f"{pack} && {command} check bench", cwd=CHECKOUT, env=settings)
    assert "test_faulty_device" in printed and re.search(r"q4_k_m: prompt / transformers' \| \d", printed)


def test_the_demo_installs_and_answers(folder):
    """pip is a stand-in, since ggsmith is installed here already."""
    (line,) = lines_of("demo")
    shutil.copytree(CHECKOUT / "tools", "tools", ignore=shutil.ignore_patterns("ggsmith", "engine", "bench"))
    write_program(folder / ".venv/bin/pip", 'echo "$@" >installed')
    assert shell(line).strip() and "--editable ." in (folder / "installed").read_text()
