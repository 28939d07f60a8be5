"""Runs atheris on load-then-run: python -m fuzz CORPUS_FOLDER [libFuzzer's options].

Give a `.qf` file in place of the folder to reproduce a finding.
"""

import collections
import random
import sys
from pathlib import Path

import atheris
from atheris.import_hook import HookManager

from fuzz import mutations

sys.path.append(str(Path(__file__).parents[1] / "tests"))

# The mutator keeps the quick copy of qfuse that it has. The target gets an instrumented one,
# without the tracing of comparisons, which is slow and helps only a mutator of bytes.
for name in [name for name in sys.modules if name.startswith("qfuse") and "_native" not in name]:
    del sys.modules[name]
with HookManager({"qfuse"}, set(), enable_loader_override=False, trace_dataflow=False):
    from fuzz import target

LIMITS = ["-max_total_time=1200", "-timeout=30", "-max_len=200000", "-rss_limit_mb=4096"]
# libFuzzer stacks mutations and splices files, which would nearly always be refused.
MUTATION = ["-mutate_depth=2", "-cross_over=0", "-len_control=0", "-reduce_inputs=0"]
outcomes = collections.Counter()


def test_one(data):
    outcomes[target.load_and_run(data)] += 1
    if outcomes.total() % 1000 == 0:
        print(dict(outcomes), file=sys.stderr)


def mutate(data, most, seed):
    data = data or b"\0"
    changed = mutations.mutate(data, random.Random(seed), lambda old: atheris.Mutate(old, most))
    return changed[:most]


def main():
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    corpus = Path(sys.argv[1])
    if not corpus.is_file():
        corpus.mkdir(parents=True, exist_ok=True)
        for name, data in target.seeds().items():
            (corpus / f"{name}.qf").write_bytes(data)
    atheris.Setup([sys.argv[0], *LIMITS, *MUTATION, *sys.argv[1:]], test_one, custom_mutator=mutate)
    atheris.Fuzz()


main()
