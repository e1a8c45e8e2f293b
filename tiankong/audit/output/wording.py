"""The wording that the terminal summary and the page share."""

from tiankong.audit.results import Clause, QuestionResult

DISCLAIMER = "以下内容由模型自动提取，可能有遗漏或误判，不构成法律意见，也不是合规结论。"
DEMONSTRATION_NOTICE = "演示：所用模型只在少量由模型编写并标注的样例上训练，结果仅用于展示功能。"
COLLECTED_TITLE = "政策称会收集的个人信息"
DENIED_TITLE = "政策称不收集或不保存的个人信息"
UNCATEGORIZED = "未分类"


def get_notices(*, demonstration: bool) -> list[str]:
    return [DEMONSTRATION_NOTICE] * demonstration + [DISCLAIMER]


def format_recall(clause: Clause) -> str:
    """Describe the dev recall, which tells how reliable "not found" is."""
    if clause["dev_recall_interval"] is None:
        return "开发集没有此类句子，召回率未知"
    low, high = clause["dev_recall_interval"]
    return (
        f"开发集召回率 {clause['dev_recall']:.0f}%，95% 置信区间 {low:.0f}%–{high:.0f}%，共 {clause['dev_support']} 句"
    )


def format_no_answer(result: QuestionResult) -> str:
    score = result["no_answer_score"]
    return "未找到答案" if score is None else f"模型判断政策未提及（无答案得分 {score:.2f}）"


def truncate_text(text: str, max_length: int = 60) -> str:
    return text[:max_length] + "……" * (len(text) > max_length)
