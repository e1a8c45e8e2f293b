"""Decide from a sentence's wording whether each item of personal data is collected or denied.

An item is denied if the operator says that it doesn't collect, read, upload, store or require it. A negation that is
conditional, is limited to a part, manner or purpose, or concerns sharing is no denial. Patterns match normalized text,
whose punctuation is half-width.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tiankong.audit.normalization import normalize_character, normalize_text
from tiankong.audit.results import DataStatus
from tiankong.audit.unwrapping import LIST_MARKER, NUMERAL

type Span = tuple[int, int]

COLLECT = "收集|采集|搜集|蒐集|获取|获得|取得|读取|访问|存取|调用|调取|索取|索要|追踪|跟踪|监听|记录|申请|接触"
STORE = "存储|储存|保存|保留|留存|上传|回传"
PROVIDE = "提供|填写|输入|提交"
NEGATION = re.compile(
    r"不会|不再|不予|不得|不能|不需要?|不必|不用|无需|无须|无法|没有|未曾?(?!经|成年|满|来)"
    r"|不(?!限|仅|但|同|时|断|定|良|当|法|满|少|低|可|影响|代表|意味|希望|想|愿|允许|授权|要(?!求))"
)
# Adverbs, coordinated verbs and a prepositional phrase may stand between a negation and its verb.
ADVERBS = (
    r"(?:再|主动|自行|直接|实际|另行|因此|进行|予以|做|作|去|被|任何|形式的?|请求|使用|需要"
    r"|[^,;。()不]{2,4}?(?:[、/和及]|或者?))"
)
PHRASE = r"(?:[在从向以]|通过)[^,;。()]{1,30}?|对[^,;。()]{1,40}?(?:进行|予以|做)(?:任何)?(?:形式的)?"
DENIED_VERB = re.compile(
    rf"{ADVERBS}{{0,4}}?(?P<phrase>{PHRASE}|[将把][^,;。()]{{1,40}}?(?={STORE}))??"
    rf"(?<!所)(?P<verb>{COLLECT}|{STORE}|涉及|(?:要求|需要)(?:[您你]|用户)?(?:向我们)?(?:{PROVIDE}))(?!到?的|在[^,]*的信息)"
)
OTHER_VERB = re.compile("提供|共享|分享|出售|披露|转让|公开|泄露|用于|承担|负责")
NOT_REQUIRED = re.compile(rf"(?:向我们)?(?P<verb>{PROVIDE})")
NO_NEED = re.compile("不需要?|不必|不用|无需|无须")
LIMITED_MANNER = re.compile(
    "默认|强制|自动|单独|擅自|私自|恶意|滥用|未经|超出|超范围|再次|重复|额外|持续|长期|永久|明文|在后台|在本地|静默|[之以]外|情况下|不需要时|影响|导致"
)
LIMITED_PART = re.compile("无关|全部|全量|完整|其他|其它|除")
LIMITED_OBJECT = re.compile("[之以]外|用于|用作|以用|来进行|[给至到]任?何?第三方|相?结合")
USER_SUBJECT = re.compile(
    r"(?:^|[如若果当因]|由于|则|请)(?:[您你]|用户)(?:[将可能也就都还仍则均并]|选择)*$|他人|任何人|请$"
)
CONDITION = re.compile(
    r"(?:如果?|若|一旦|当|假如)[^,]*?(?:不|未|没有)|未经|非经|未[获征得]|除非|否则|(?:同意|授权|许可)之?前"
    r"|拒绝|关闭|取消|撤回|撤销|注销|停用|卸载|清除|删除[^,]*后|除[^,]*(?:同意|授权|许可|允许|上述|前述)[^,]*外"
)
TRAILING_CONDITION = re.compile(r"除非[^,]*(?:[您你]|同意|授权)|(?:同意|授权)[^,]*除外")
CONDITIONAL_CLAUSE = re.compile(r"(?<![例比诸])如果?(?!下)|若|一旦")
AFFIRMATION = re.compile(
    rf"(?:会|将|需要?|须|仅|只|可能|要)[^,不]{{0,12}}?(?:{COLLECT}|{STORE}|展示|处理|识别)|(?:{COLLECT})[您你了]|会使用"
)
PREDICATE = re.compile(f"{COLLECT}|{PROVIDE}|我们|(?<!社)会(?![员话议])|需要?|可以|用于|属于|除外")
LOCAL_STORAGE = re.compile(r"[仅只][^,]*(?:本地|设备|终端|手机)")
CONTRAST = re.compile(r"但|而(?!且)|(?<!不)仅|只(?=会|是|在|收|需|记|读|保)|(?<![不社])会(?![员话议])")
EXAMPLE_START = re.compile(r"例如|比如|诸如|如(?![果您你需])|包括|包含|含|即(?![可使])|以及|及|和|或|亦或")
ANAPHORA = re.compile(r"这些|这类|此类|该类|该等|上述|前述|以上|该信息|它们|生物(?:识别|特征)")
EMPTY_OBJECT = re.compile(
    rf"(?:{COLLECT}|{STORE}|[、/或和及与并]|使用|处理|共享|分享|[至到给]?(?:我们的?)?(?:服务器|云端)端?)*"
)
MAX_FILLER_LENGTH = 5  # characters besides the items, in a clause that only continues a list
MAX_CONTEXT_LENGTH = 500  # characters on each side of a negation, which keeps the time linear in a sentence's length


@dataclass
class Denial:
    negation: Span
    verb: Span
    scope_end: int
    fronted_object: Span  # as in 不会对…进行收集; empty if there is none
    statement: Span  # the text between semicolons that contains the denial


def iter_list_introductions(sentences: Iterable[str]) -> Iterator[str]:
    """Yield for each sentence the one that introduces it as a list item, such as 我们不会收集：, or an empty string."""
    introduction, list_style = "", None
    for sentence in sentences:
        marker = LIST_MARKER.match(sentence)
        style = (
            re.sub(rf"[\da-z①-⒛]+|({NUMERAL})", lambda match: "一" if match[1] else "1", marker[0]) if marker else ""
        )
        if list_style not in (None, style) or PREDICATE.search(normalize_text(sentence)):
            introduction = ""
        yield introduction
        introduction, list_style = (sentence, None) if normalize_text(sentence).endswith(":") else (introduction, style)


def classify_mentions(sentence: str, spans: Sequence[Span], introduction: str = "") -> list[DataStatus]:
    """Return the status of each span of `sentence`, which is read as the continuation of `introduction`."""
    prefix, characters = normalize_text(introduction), list(map(normalize_character, sentence))
    text, offsets = prefix + "".join(characters), list(accumulate(map(len, characters), initial=len(prefix)))
    mentions = [(offsets[start], offsets[end]) for start, end in spans]
    denied = {mention for denial in _iter_denials(text, mentions) for mention in _find_denied(text, denial, mentions)}
    return ["denied" if mention in denied else "collected" for mention in mentions]


def _iter_denials(text: str, mentions: list[Span]) -> Iterator[Denial]:
    for negation in NEGATION.finditer(text):
        verb = DENIED_VERB.match(text, negation.end())
        if NO_NEED.fullmatch(negation[0]) and (provision := NOT_REQUIRED.match(text, negation.end())):
            verb = provision
        if not verb or LIMITED_MANNER.search(verb[0]):
            continue
        is_noun = any(start <= verb.start("verb") < end for start, end in mentions)  # as in 浏览记录
        if is_noun or OTHER_VERB.search(verb.groupdict().get("phrase") or ""):
            continue
        start = _find_start(text, negation.start(), ";。")
        end = _find_end(text, verb.end(), ";。")
        subject = text[_find_start(text, negation.start(), ",;。:(") : negation.start()]
        if USER_SUBJECT.search(subject) and not NO_NEED.fullmatch(negation[0]):
            continue
        if CONDITIONAL_CLAUSE.search(subject) or CONDITION.search(text, start, negation.start()):
            continue
        if TRAILING_CONDITION.search(text, verb.end(), end):
            continue
        preposition = re.search("[对将把]", text[negation.end() : verb.start("verb")])
        object_start = negation.end() + preposition.end() if preposition else verb.start("verb")
        scope_end = _find_scope_end(text, verb.end(), mentions)
        yield Denial(negation.span(), verb.span("verb"), scope_end, (object_start, verb.start("verb")), (start, end))


def _find_start(text: str, offset: int, delimiters: str) -> int:
    min_start = max(0, offset - MAX_CONTEXT_LENGTH)
    return max(min_start, *(text.rfind(delimiter, min_start, offset) + 1 for delimiter in delimiters))


def _find_end(text: str, offset: int, delimiters: str) -> int:
    max_end = min(len(text), offset + MAX_CONTEXT_LENGTH)
    depth = 0
    for index in range(offset, max_end):
        depth += (text[index] == "(") - (text[index] == ")")
        if depth < 0 or (depth == 0 and text[index] in delimiters):
            return index
    return max_end


def _find_scope_end(text: str, verb_end: int, mentions: list[Span]) -> int:
    """Return the end of the verb's object, which includes the following clauses that only list or give examples."""
    end = _find_end(text, verb_end, ",;。")
    has_colon = ":" in text[verb_end:end]
    while end - verb_end < MAX_CONTEXT_LENGTH and text[end : end + 1] in ((",", ";") if has_colon else (",",)):
        start, next_end = end + 1, _find_end(text, end + 1, ",;。")
        filler_length = next_end - start - sum(last - first for first, last in mentions if start <= first < next_end)
        is_list = (has_colon or filler_length <= MAX_FILLER_LENGTH) and not PREDICATE.search(text, start, next_end)
        if not is_list and not EXAMPLE_START.match(text, start):
            break
        end = next_end
    contrast = CONTRAST.search(text[verb_end:end].replace("但不限", "并不限"))
    return verb_end + contrast.start() if contrast else end


def _find_denied(text: str, denial: Denial, mentions: list[Span]) -> list[Span]:
    verb_end, object_text = denial.verb[1], text[denial.verb[1] : denial.scope_end]
    if LIMITED_OBJECT.search(object_text):
        return []
    objects = [
        (start, end)
        for start, end in mentions
        if denial.fronted_object[0] <= start < denial.fronted_object[1]
        or (verb_end <= start < denial.scope_end and not _is_partial(text[verb_end:start]))
    ]
    # The statement's other mentions are denied if they are the topic, or name an item that is denied.
    has_implicit_object = not objects and bool(EMPTY_OBJECT.fullmatch(object_text) or ANAPHORA.search(object_text))
    names = [text[start:end] for start, end in objects]
    return objects + [
        (start, end)
        for start, end in mentions
        if denial.statement[0] <= start < denial.statement[1]
        and not denial.negation[0] <= start < denial.scope_end
        and (
            (has_implicit_object and start < denial.negation[0])
            or any(name in text[start:end] or text[start:end] in name for name in names)
        )
        and not _is_affirmed(text, denial, start)
    ]


def _is_partial(modifier: str) -> bool:
    """Return whether the text between the verb and an item denies only a part of the item."""
    return bool(LIMITED_PART.search(re.split("[、,或]", modifier)[-1]))


def _is_affirmed(text: str, denial: Denial, offset: int) -> bool:
    """Return whether the mention at `offset`, which is outside the denial's scope, is said to be collected."""
    clause_end = _find_end(text, offset, ",;。")
    if offset >= denial.scope_end:
        return not LOCAL_STORAGE.search(text, _find_start(text, offset, ","), clause_end)
    if clause_end < denial.negation[0] and re.search(COLLECT, text[offset:clause_end]):
        return True
    prefix = text[denial.statement[0] : offset]
    is_storage = re.fullmatch(STORE, text[denial.verb[0] : denial.verb[1]])
    return bool(AFFIRMATION.search(prefix) or (is_storage and re.search(f"{PROVIDE}|授权|允许", prefix)))
