import sys

import audit_scaling
import audit_status
from support.data import write_records


def test_scaling_benchmark_counts_repeated_sentences_once(tmp_path, runs, monkeypatch, capsys):
    write_records(tmp_path / "policies.jsonl", [{"text": f"收集姓名。第{index}句。"} for index in range(3)])
    arguments = [tmp_path / "policies.jsonl", "--output_dir", tmp_path, "--sizes", 3]
    arguments += ["--tagger", runs / "tag", "--classifier", runs / "classify"]
    monkeypatch.setattr(sys, "argv", ["audit_scaling.py", *map(str, arguments)])
    monkeypatch.setattr(audit_scaling, "run_in_new_process", lambda function, argument: function(argument))
    audit_scaling.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 3 | 27 | 6 | 4 |")


def test_status_benchmark_compares_rule_with_baseline(tmp_path):
    rows = [("不会收集姓名。", "denied"), ("不会收集电话。", "denied"), ("不会收集地址。", "collected")]
    records = [{"text": text, "spans": [{"start": 4, "end": 6, "status": status}]} for text, status in rows]
    write_records(tmp_path / "labeled.jsonl", records)
    assert audit_status.score_file(tmp_path / "labeled.jsonl").endswith("| 2 / 1 / 3 | 2 / 1 / 3 | 2 of 2 | 1 |")
