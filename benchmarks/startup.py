"""Time `zsvqa --help`."""

from harness import ZSVQA, TargetChecker, run_process

checker = TargetChecker()
duration = run_process(*ZSVQA, "--help", repeats=10).wall_seconds
checker.check(f"zsvqa --help: {duration:.2f} s (target 0.3 s)", duration <= 0.3)
checker.exit()
