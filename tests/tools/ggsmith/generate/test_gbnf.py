"""GBNF means what it means in llama.cpp."""

import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest

import ggsmith
from ggsmith._generate import gbnf_automaton, gbnf_masks
from ggsmith._generate.grammar import Grammars
from ggsmith._generate.vocabulary import Vocabulary
from tests.support.checkpoints import END, PROSE, TURN, save_checkpoint, train_tokenizer
from tests.support.commands import find_folder, output_of
from tests.support.judges import stock_tool

JSON = r"""
root   ::= "{" gap (member ("," gap member)*)? "}"
member ::= text gap ":" gap value gap
value  ::= root | "[" gap (value gap ("," gap value gap)*)? "]" | text | number | "true" | "false" | "null"
text   ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
gap    ::= ([ \t\n] gap)?
"""
CATS = 'root ::= word "s" | "(" root ")"\nword ::= [a-z]+'
LINES = 'root ::= "a" ws "\\n" "b" | "(" root ")"\nws ::= [ \\n]*'
GRAMMARS = [
    JSON,
    CATS,
    LINES,
    r'root ::= "\u00e9\xef\U0001F30A\t\r\n\\\"\[\]" "ж北"',
    r"root ::= [\u0430-\u044f] [^\x00-\xff] [à-北] [\U0001F300-\U0001F30F] [^a-zc-e0]",
    r"root ::= [-a] [a-] [+--] [\]\[] [a^] [^^] [.*$&&~|(] [[:a:] [z-ab] [#] []",
    'root ::= start Start start-1 1\nstart ::= "a"\nStart ::= "b"\nstart-1 ::= "c"\n1 ::= "d"',
    'start ::= "t"+\nroot ::= start "he"',
    'root ::= "a"\nroot ::= "b"',
    'root ::= "th"{2} [a-z]{ 1 , 3 } "e"{2,} "x"{0} "s" {0,1} "1"+? "2"?{2}',
    'root ::= | "a" | ("b" |) "" ()',
    '# start: here\r\nroot ::= # why\r\n "a" | # or\r\n ( "b"\r\n | "#"\r\n * ) x # end\rx ::= "\n"',
    'root ::= . . "\\n" .{2}',
    'root ::= sum\nsum ::= term "+" sum | term\nterm ::= [0-9]+ | "(" sum ")" | "(" sum ")" "!"',
    'root ::= ([a-z]+ " "?){1,4} "."',
    'root ::= <think> !</think>{0,3} </think> [a-z]+ <|turn|> "a"',
    'root ::= <[70]>? (<[70]> "1" | [a-z] "2" | !<[70]> "3")',
]
MALFORMED = {
    'x ::= "a"': "no rule named root",
    'root ::= "a"\nunused ::= absent': "the rule absent is not defined, in line 2",
    'root ::= "a"\n  | "b"': "a rule's name is expected, in line 2",
    'root = "a"': "::= is expected",
    'root ::= "a': 'a closing " is missing',
    "root ::= [a": "a closing ] is missing",
    'root ::= ("a"': "a closing ) is missing",
    'root ::= "a")': "the end of the rule is expected",
    "root ::= *": "the end of the rule is expected",
    r"root ::= [\d]": r"no such escape, in line 1 at `\d]`",
    r'root ::= "\u00e"': "no such escape",
    'root ::= "a"{,2}': "counts are written as",
    "root ::= <absent>": "the model has no such token",
    "root ::= root": "no token of the model can come next",
}


def allowed(constraint, count):
    constraint.restrict(logits := np.zeros(count, np.float32))
    return np.isfinite(logits)


def grammars_over(pieces):
    """The last token ends a reply."""
    return Grammars(Vocabulary([*pieces, b""], frozenset(), frozenset([len(pieces)]), lambda text: []))


BYTES = grammars_over([bytes([byte]) for byte in range(256)])


def accepts(grammar, text):
    constraint = BYTES.compile(grammar)
    for byte in text.encode():
        if not allowed(constraint, 257)[byte]:
            return False
        constraint.accept(byte)
    return allowed(constraint, 257)[256]


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    tokenizer = train_tokenizer([PROSE, '{"a": [1, {"b": "c"}], "d": null}\n \n(cats) (1+2)!' * 3], size=440)
    tokenizer.add_tokens(["<think>", "</think>"])
    folder = save_checkpoint(tmp_path_factory.mktemp("thinker"), tokenizer)
    return ggsmith.convert(folder, tmp_path_factory.mktemp("gguf") / "m.gguf", type="f16")


@pytest.fixture(scope="module")
def stock_masks(model_file, tmp_path_factory):
    prefix, program = stock_tool("llama-cli").resolve().parents[1], tmp_path_factory.mktemp("judge") / "masks"
    flags = ["-I", find_folder(prefix / "include", "llama.h"), f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"]
    output_of("cc", Path(__file__).with_name("stock_masks.c"), *flags, "-o", program)

    def masks(replies):
        words = [word for grammar, tokens in replies for word in (grammar, " ".join(map(str, tokens)))]
        return [lines.split() for lines in output_of(program, model_file, *words).split("\n\n")[:-1]]

    return masks


def random_rules(chance, recursion):
    """Three rules over a, b and c, as trees. With "right", a rule calls another only after a letter."""

    def tree(depth):
        kind = chance.choice(["text", "class", "call"] + ["sequence", "choice", "repeat"] * depth)
        if kind in ("text", "class"):
            return kind, "".join(chance.choices("abc", k=chance.randint(1, 2)))
        if kind == "call":
            call = "call", chance.choice(names)
            return call if recursion == "any" else ("sequence", ("text", chance.choice("abc")), call)
        if kind == "repeat":
            counts = chance.choice([(0, 1), (0, None), (1, None), (2, 2), (1, 3), (2, None)])
            body = tree(depth - 1)
            return kind, body if recursion == "any" else ("sequence", ("class", "ab"), body), *counts
        return kind, tree(depth - 1), tree(depth - 1)

    names = ["root", "x", "y"]
    return {name: ("choice", tree(2), ("text", chance.choice(["", "a", "bc"]))) for name in names}


def written(tree):
    match tree:
        case dict():
            return "\n".join(f"{name} ::= {written(body)}" for name, body in tree.items())
        case "repeat", body, least, most:
            return f"({written(body)}){{{least},{most or ''}}}"
        case kind, left, right:
            return f"({written(left)} {'|' * (kind == 'choice')} {written(right)})"
        case kind, text:
            return {"text": f'"{text}"', "class": f"[{text}]", "call": text}[kind]


def language(rules, longest):
    """Every text of the root up to a length, by the definition: the least sets that satisfy the rules."""

    def joined(lefts, rights):
        return {left + right for left in lefts for right in rights if len(left) + len(right) <= longest}

    def texts(tree):
        match tree:
            case "repeat", body, least, most:
                once, powers = texts(body), [{""}]
                for _ in range(most or longest):
                    powers.append(joined(powers[-1], once))
                return set().union(*powers[least:])
            case kind, left, right:
                return texts(left) | texts(right) if kind == "choice" else joined(texts(left), texts(right))
            case kind, text:
                return known[text] if kind == "call" else set(text) if kind == "class" else {text}

    known = {name: set() for name in rules}
    while (grown := {name: texts(body) for name, body in rules.items()}) != known:
        known = grown
    return known["root"]


def test_every_mask_along_random_replies_is_llama_cpps(model_file, stock_masks):
    chance, session = random.Random(0), ggsmith.Model(model_file)._session
    vocabulary = session.vocabulary
    # llama.cpp also lets a control token pass as its text, and bytes that UTF-8 forbids. It never allows a NUL.
    unlike = vocabulary.controls - vocabulary.ends
    unlike |= {
        id_ for id_, text in enumerate(vocabulary.tokens) if re.search(rb"[\0\xc0\xc1\xe0\xed\xf0\xf4-\xff]", text)
    }
    alike = [id_ for id_ in range(session.vocab_size) if id_ not in unlike]
    in_ascii = [id_ for id_ in alike if vocabulary.tokens[id_].isascii()]
    replies, masks = [], []
    for grammar in GRAMMARS * 4 + [written(random_rules(chance, "right")) for _ in range(40)]:
        constraint, tokens, steps = session.grammars.compile(grammar), [], []
        compared = np.array(in_ascii if "!<" in grammar else alike)  # our "any other token" may be a stray byte
        while True:
            mask = allowed(constraint, session.vocab_size)
            steps.append(set(compared[mask[compared]].tolist()))
            choices = sorted(steps[-1] - {END} or set(np.flatnonzero(mask).tolist()) & {TURN})
            if not choices or len(tokens) == 20:
                break
            # Punctuation comes often, or a reply would never leave its first string.
            marks = [id_ for id_ in choices if re.search(rb'[]["{}():]', vocabulary.tokens[id_])]
            tokens.append(chance.choice(chance.choice([choices, marks or choices])))
            constraint.accept(tokens[-1])
        replies.append((grammar, tokens))
        masks.append((compared, steps))
    for reply, (compared, ours), lines in zip(replies, masks, stock_masks(replies), strict=True):
        assert lines != ["refused"], reply
        for step, (mask, line) in enumerate(zip(ours, lines, strict=True)):
            differing = mask ^ {id_ for id_ in compared.tolist() if line[id_] == "1"}
            assert not [vocabulary.tokens[id_] for id_ in differing], (reply, step)


def test_what_llama_cpp_refuses_is_refused_with_its_cause(stock_masks):
    assert stock_masks([(grammar, []) for grammar in MALFORMED]) == [["refused"]] * len(MALFORMED)
    for grammar, cause in MALFORMED.items():
        with pytest.raises(ggsmith.Error, match=f"cannot be compiled: .*{re.escape(cause)}"):
            BYTES.compile(grammar)


def test_random_grammars_give_exactly_their_language_even_with_left_recursion():
    chance, pieces = random.Random(1), ["a", "b", "c", "ab", "ca", "bcb"]
    grammars = grammars_over([piece.encode() for piece in pieces])

    def replies(constraint, text):
        mask = allowed(constraint, len(pieces) + 1)
        found = {text} if mask[-1] else set()
        for token, piece in enumerate(pieces):
            if mask[token] and len(text + piece) <= 4:
                (fork := constraint.fork()).accept(token)
                found |= replies(fork, text + piece)
        return found

    for _ in range(80):
        rules = random_rules(chance, "any")
        assert replies(grammars.compile(written(rules)), "") == language(rules, 4), written(rules)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (CATS, ["cats", "((ss))"], ["cat", "s", "(cats"]),
        (LINES, ["a\nb", "(a \n \nb)"], ["a b", "a\n b"]),
        (r'root ::= "\u00e9" [\xe0-\xe9]', ["éà"], ["é", "éê"]),
        ('root ::= start\nstart ::= "a"', ["a"], [""]),
        (r"root ::= snake_case [a\-c]" + '\nsnake_case ::= "a"{2,400000}', ["aa-", "aaac"], ["a-", "aab"]),
    ],
)
def test_known_texts(grammar, good, bad):
    assert [text for text in good + bad if accepts(grammar, text)] == good


def test_a_class_has_the_characters_of_its_range_in_utf_8():
    edges = [0x7F, 0x80, 0x7FF, 0x800, 0x1234, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x54321, 0x10FFFE]
    near = [code + step for code in edges for step in (-4096, -64, -1, 0, 1, 64, 4096)]
    codes = sorted({code for code in near if 0 < code < 0xD800 or 0xE000 <= code <= 0x10FFFF})
    invalid = [b"\xc0\x80", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80"]
    grammars = grammars_over([chr(code).encode() for code in codes] + invalid)
    for (low, high), sign in itertools.product(itertools.combinations(edges, 2), ["", "^"]):
        mask = allowed(grammars.compile(f"root ::= [{sign}\\U{low:08x}-\\U{high:08x}]"), len(codes) + len(invalid))
        assert mask.tolist() == [(low <= code <= high) != bool(sign) for code in codes] + [False] * len(invalid)


def test_a_prefill_may_hold_a_named_token(model_file):
    grammars = ggsmith.Model(model_file)._session.grammars
    assert grammars.compile("root ::= <think> [a-z]+ </think>", "<think>tide</think>").is_complete


@pytest.mark.parametrize(("grammar", "start", "more"), [(JSON, '{"a":[', '"b c",  \n 12,'), (CATS, "(", "cats")])
def test_a_longer_reply_of_the_same_shape_needs_no_new_states(grammar, start, more):
    """That is what keeps masks cheap."""

    def states(repeats):
        constraint = BYTES.compile(grammar, start + more * repeats)
        return len(constraint._matcher._memory.automaton_for_step().states)

    assert states(3) == states(50)


def test_a_reply_goes_on_when_all_that_was_remembered_is_dropped(monkeypatch):
    monkeypatch.setattr(gbnf_masks, "_WORK_REMEMBERED", 0)
    monkeypatch.setattr(gbnf_masks, "_MASKS_REMEMBERED", 0)
    monkeypatch.setattr(gbnf_automaton, "_DEEPEST_SHARING", 1)
    assert accepts(JSON, '{"é":[{}, [1e3]] }') and not accepts(JSON, '{"é":[{}, [1e3] }')


def test_a_grammar_that_takes_too_much_work_is_refused(monkeypatch):
    monkeypatch.setattr(gbnf_masks, "_WORK_OF_A_STEP", 20_000)
    with pytest.raises(ggsmith.Error, match="too many ways"):
        BYTES.compile('root ::= root root | "a"', "a" * 200)


def test_a_chain_of_rules_may_be_long():
    chain = "".join(f'r{i} ::= r{i + 1} "b"?\n' for i in range(1200))
    assert accepts(f'root ::= r0\n{chain}r1200 ::= "a"', "a")
