import re

import pytest

from tiankong.audit.denial import classify_mentions, iter_list_introductions

MENTION = re.compile(r"\[(?P<collected>.*?)\]|<(?P<denied>.*?)>")


def parse_example(example):
    """Return the sentence, spans and statuses of an example with [collected] and <denied> items."""
    spans, statuses = [], []
    for index, match in enumerate(MENTION.finditer(example)):
        spans.append((match.start() - 2 * index, match.end() - 2 * index - 2))
        statuses.append(match.lastgroup)
    return re.sub(r"[][<>]", "", example), spans, statuses


@pytest.mark.parametrize(
    "example",
    [
        "我们不会收集您的<身份证号>、<银行卡号>。",
        "我们不收集<姓名>，<性别>，<年龄>等信息。",
        "我们会收集您的[手机号]，但不会收集您的<通讯录>。",
        "我们不会读取<通讯录>，只收集[设备型号]。",
        "我们不读取<短信>而只记录[验证码]。",
        "我们不会收集<指纹>；注册时需要[邮箱]。",
        "我们不会收集您的<指纹>，[手机号]仅用于登录。",
        "我们收集[订单信息]（不会获取<支付密码>）和[收货地址]。",
        "我们不会以任何方式收集、存储或使用您的<人脸信息>。",
        "我们不会通过[麦克风]获取您的<通话内容>。",
        "我们不会将您的<照片>上传至服务器。",
        "我们不会对您的<声纹>进行采集。",
        "我们不会收集敏感信息，例如<病史>和<宗教信仰>。",
        "我们不会收集敏感信息，包括但不限于<病史>。",
        "我们不会收集以下信息：<身份证号>；<银行卡号>。",
        "您的<指纹>不会被收集。",
        "对于<身份证号>，我们不会收集。",
        "<人脸信息>由手机厂商验证，我们不会获取这些信息。",
        "我们不会采集<指纹>，您的<指纹>仅保存在设备上。",
        "您无需提供<身份证号>即可浏览。",
        "我们不会要求您提供<银行卡密码>。",
        "如果您使用刷脸支付，我们不会保存您的<人脸图像>。",
        "除法律另有规定外，我们不会收集您的<行踪轨迹>。",
        "自本版本起，我们不再收集<IMEI>。",
        "我們**不會**蒐集您的 <身分證字號>。",
        "如您不提供[手机号]，将无法注册。",
        "不提供[手机号]不影响浏览。",
        "如果您不同意我们收集[位置信息]，您将无法导航。",
        "若您不授权，我们不会获取您的[位置信息]。",
        "您关闭权限后，我们将不再读取[通讯录]。",
        "未经您的同意，我们不会收集您的[位置信息]。",
        "未经同意不会收集您的[位置信息]。",
        "我们不会在未经您同意的情况下读取[相册]。",
        "我们不会读取[相册]，除非您主动上传。",
        "我们不会默认开启或自动读取[相册]。",
        "我们不会收集[手机号]以外的信息。",
        "除[手机号]外，我们不会收集其他信息。",
        "我们不会读取您的全部[通讯录]。",
        "我们不会收集[位置信息]用于广告。",
        "我们不会向第三方提供您的[姓名]和[浏览记录]。",
        "我们不会将收集到的[位置信息]出售给他人。",
        "我们不会把您的[照片]上传给任何第三方。",
        "我们收集的信息包括但不限于[姓名]、[访问记录]。",
        "我们会收集[人脸图像]用于验证，不会保存这些信息。",
        "我们不仅收集[姓名]，还收集未成年人的[年龄]。",
        "您将无法上传[照片]。",
        "请不要上传[身份证照片]。",
    ],
)
def test_status_follows_wording(example):
    sentence, spans, expected = parse_example(example)
    assert classify_mentions(sentence, spans) == expected


@pytest.mark.parametrize(
    "examples",
    [
        ["我们不会收集以下信息：", "（1）<身份证号>；", "（2）<银行卡号>。", "二、[位置信息]", "（1）[经纬度]"],
        ["我们不会收集：", "<指纹>", "<人脸>", "注册时请填写[手机号]。", "[昵称]"],
        ["未经同意，我们不会收集：", "1. [通讯录]"],
        ["我们会收集：", "1. [通讯录]"],
    ],
)
def test_list_items_take_the_status_of_their_introduction(examples):
    sentences, spans, expected = zip(*map(parse_example, examples), strict=True)
    introductions = iter_list_introductions(sentences)
    assert tuple(map(classify_mentions, sentences, spans, introductions, strict=True)) == expected
