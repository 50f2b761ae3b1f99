import sys

import ggsmith

ZIG = (sys.executable, "-m", "ziglang", "cc")


def planted(instruction):
    return f"""
        int innocent(int x) {{ return x + 1; }}
        __attribute__((noinline)) static void culprit(void) {{ __asm__ volatile("{instruction}"); }}
        int caller(void) {{ culprit(); return 2; }}
    """


def culprits(file, variant):
    return [each["function"] for each in ggsmith.audit(file, variant)["functions"]]
