import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import PRIVACY

from tiankong.audit.unwrapping import unwrap_text
from tiankong.data.sentences import find_sentence_spans


def list_sentences(text):
    return [text[start:end] for start, end in find_sentence_spans(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "在您下单并且确认付款之后，我们会记录您的收货\r\n  地址。您可以在账户页面更正您的联系\r\n  电话。",
            "在您下单并且确认付款之后，我们会记录您的收货地址。您可以在账户页面更正您的联系电话。",
        ),
        ("1.我们会在您注册账号时收集您的手机\n号码；\n2.昵称", "1.我们会在您注册账号时收集您的手机号码；\n2.昵称"),
        ("为了统计，我们收集设备的Android\nID和型号。", "为了统计，我们收集设备的Android ID和型号。"),
        (
            "为了统计，我们会读取您的IM\nEI，并记录您的设备型号和品\n牌。",
            "为了统计，我们会读取您的IMEI，并记录您的设备型号和品牌。",
        ),
    ],
)
def test_wrapped_lines_are_joined(text, expected):
    assert unwrap_text(text).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "信息的收集\n我们会收集您的姓名。",
        "一、我们如何收集和使用信息\n在您注册账号并登录的时候，我们会收集您的姓名和手机号码。",
        "# 我们如何收集、使用您的个人信息\n我们会收集您的姓名。",
        "为了提供服务，我们会收集下列信息\n（一）姓名，用于确认收货人身份\n（二）电话，用于联系收货人\n- 地址",
        "为了提供服务，我们会收集下列信息：\n姓名，用于确认收货人的身份；\n电话，用于联系收货人。",
        "姓名\n手机号码\n电子邮箱",
        "软件名称：青禾地图定位服务\n使用目的：显示附近的门店。",
    ],
)
def test_headings_and_list_items_stay_apart(text):
    assert unwrap_text(text).text == text


@pytest.mark.parametrize("width", [12, 18, 20, 25, 32, 40])
def test_wrapped_sample_has_the_same_sentences(width):
    text = (PRIVACY / "policy.txt").read_text(encoding="utf-8")
    wrapped = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
    assert list_sentences(unwrap_text(wrapped).text) == list_sentences(text)


@given(
    st.lists(st.sampled_from(["我们收集您的手机号码", "，", "。", "ID", "1.", " ", "\n", "\r\n", "\u3000"])).map(
        "".join
    )
)
def test_offsets_map_every_character_to_the_original(text):
    unwrapped = unwrap_text(text)
    spans = [unwrapped.get_original_span(i, i + 1) for i, character in enumerate(unwrapped.text) if character.strip()]
    assert spans == [(index, index + 1) for index, character in enumerate(text) if character.strip()]
