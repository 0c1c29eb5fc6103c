"""Half the devices attack, and the auditor judges their updates under masks."""

from typing import Any

import floa_app

RUNS: dict[str, dict[str, Any]] = {
    "in the clear": {},
    "private": {"private": True},
    # Noise limits what anyone can learn about one of a device's examples, from the model too.
    "with noise too": {"private": True, "privacy_epsilon": 8},
}


def main(**settings: Any) -> None:
    usual: dict[str, Any] = {
        "strategy": "fl-oa-cone",
        "attack": "sign-flip",
        "num_devices": 10,
        "fraction_train": 1,
        "num_server_rounds": 30,
        "progress": False,
    }
    print(f"{'':16}accuracy  attackers' weight  ε")
    for name, own in RUNS.items():
        summary = floa_app.run(**usual | own | settings).summary
        accuracy, weight = summary["final"]["accuracy"], 100 * summary["attacker-weight"]
        spent = f"{summary['epsilon']:.1f}" if summary["epsilon"] else ""
        print(f"{name:16}{accuracy:8.1f}{weight:19.1f}  {spent}".rstrip())


if __name__ == "__main__":
    main()
