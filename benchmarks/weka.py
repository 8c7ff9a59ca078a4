"""Running Weka's multiple-instance classifiers, from Debian's ``weka`` package."""

import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np

JAR = Path("/usr/share/java/weka.jar")
AVAILABLE = JAR.exists() and shutil.which("java") is not None


def arff(bags: list[np.ndarray], labels: np.ndarray, first: int, n_ids: int) -> str:
    head = [
        "@relation bags",
        f"@attribute id {{{','.join(map(str, range(n_ids)))}}}",
        "@attribute bag relational",
        *(f"@attribute x{at} numeric" for at in range(bags[0].shape[1])),
        "@end bag",
        "@attribute class {0,1}",
        "@data",
    ]
    texts = ("\\n".join(",".join(f"{v:.9g}" for v in row) for row in bag.tolist()) for bag in bags)
    rows = [f'{first + at},"{text}",{labels[at]}' for at, text in enumerate(texts)]
    return "\n".join([*head, *rows, ""])


def run(name: str, train: tuple, test: tuple, options: list[str], cap: int) -> str:
    """Train on one (bags, labels) pair and test on another; return what Weka prints.

    `cap` counts CPU seconds, so that a busy machine does not put Weka over it.
    """
    with tempfile.TemporaryDirectory() as folder:
        n_train, n_ids = len(train[1]), len(train[1]) + len(test[1])
        files = Path(folder, "train.arff"), Path(folder, "test.arff")
        files[0].write_text(arff(*train, 0, n_ids))
        files[1].write_text(arff(*test, n_train, n_ids))
        command = ["java", "-XX:+UseSerialGC", "-Xmx4g", "-cp", JAR, f"weka.classifiers.mi.{name}"]
        command += ["-t", files[0], "-T", files[1], *options]
        # Not preexec_fn: that forks, and the page faults would slow the fit that is timed next.
        done = subprocess.run(["prlimit", f"--cpu={cap}", *command], capture_output=True, text=True)
    if done.returncode == -signal.SIGKILL:
        raise TimeoutError(f"Weka's {name} needs more than {cap} s.")
    done.check_returncode()
    return done.stdout


def predictions(name: str, train: tuple, test_bags: list[np.ndarray], cap: int) -> np.ndarray:
    test = test_bags, np.zeros(len(test_bags), dtype=int)
    printed = run(name, train, test, ["-p", "0"], cap)
    found = re.findall(r"^\s*\d+\s+1:0\s+\d:(\d)", printed, re.MULTILINE)
    if len(found) != len(test_bags):
        raise RuntimeError(f"Weka's {name} gave no predictions.")
    return np.array(found, dtype=int)
