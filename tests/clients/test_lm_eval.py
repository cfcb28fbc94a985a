"""lm-eval scores a multiple-choice task through the server as it does with transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from support.parity import BF16_GAP
from support.servers import serving

pytestmark = pytest.mark.clients

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The questions are model-written. The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Madrid", "a kind of cheese"],
    "Which animal barks?": ["a dog", "a fish", "an owl"],
    "What is seven times eight?": ["56", "54", "63"],
    "What does ice become when it melts?": ["water", "sand", "smoke and ash"],
    "Which planet is nearest to the Sun?": ["Mercury", "Earth", "Jupiter"],
    "How many legs has a spider?": ["eight", "six", "four"],
    "Who wrote Hamlet?": ["William Shakespeare", "Charles Dickens", "Jane Austen"],
    "Which gas do plants take in?": ["carbon dioxide", "helium", "neon"],
}


@pytest.fixture
def evaluate(tmp_path):
    rows = [{"question": q, "choices": choices} for q, choices in QUESTIONS.items()]
    (data := tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def run(back_end, arguments, **options):
        output = lm_eval.simple_evaluate(
            back_end, arguments, tasks=["quiz"], task_manager=tasks, bootstrap_iters=0, **options
        )
        scores = [each for sample in output["samples"]["quiz"] for each in sample["filtered_resps"]]
        return output["results"]["quiz"], scores

    return run


def test_local_completions_scores_as_the_hf_back_end_does(smollm, evaluate):
    expected, expected_scores = evaluate("hf", f"pretrained={MODEL},dtype=float32", device="cpu")
    with serving(smollm) as server:
        arguments = f"model={MODEL},base_url={server.url}/v1/completions"
        results, scores = evaluate("local-completions", arguments, batch_size=4)
    gaps = [abs(ours[0] - theirs[0]) for ours, theirs in zip(scores, expected_scores, strict=True)]
    print(results, f"mean gap {sum(gaps) / len(gaps):.3f}, largest {max(gaps):.3f}")
    assert results == expected
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in expected_scores]
    assert sum(gaps) / len(gaps) < BF16_GAP
