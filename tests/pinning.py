"""Holds results to those in `stored/pinned`. With NUMGAP_REPIN=1, the tests write them anew."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest

PINNED = Path(__file__).parent / "stored" / "pinned"
_FLOAT32_NOISE_DB, _MAIN_SHARE = 100.0, 0.15


def assert_pinned(group, name, result):
    """Only what does not depend on the processor is held: no small shares, and SNRs to 1.5 dB."""
    if not version("executorch").startswith("1.6"):
        return
    path, summary = PINNED / f"{group}.json", _summary(result)
    pins = json.loads(path.read_text()) if path.exists() else {}
    if os.environ.get("NUMGAP_REPIN"):
        lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (pins | {name: summary}).items())
        path.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")
        return
    pin = pins[name]
    assert (summary["verdict"], summary["faults"]) == (pin["verdict"], pin["faults"])
    assert summary["sites"] == pin["sites"]
    assert summary["snr_db"] == pytest.approx(pin["snr_db"], abs=1.5)
    shares = {site["name"]: site["share"] for site in result["sites"]}
    assert {site: shares[site] for site in pin["shares"]} == pytest.approx(pin["shares"], abs=0.1)


def _summary(result):
    snr_db = float(result["snr_db"])
    is_measured = abs(snr_db) < _FLOAT32_NOISE_DB
    main = [site for site in result["sites"] if abs(float(site["share"])) > _MAIN_SHARE]
    return {
        "verdict": result["verdict"],
        "snr_db": round(snr_db, 1) if is_measured else "high" if snr_db > 0 else "none",
        "sites": len(result["sites"]),
        "faults": sorted([f["site"], f["cause"]] for f in result["findings"] if f["fault"]),
        "shares": {site["name"]: round(site["share"], 2) for site in main if is_measured},
    }
