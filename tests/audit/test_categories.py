import pytest

from tiankong import TiankongError
from tiankong.audit.categories import CategoryTable, Entry

HEADER = "category,item,sensitive,synonyms\n"


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["手机号", "电话号码", "收件人手机号码", "手機號碼"], Entry("联系方式", "电话号码", False)),
        (["IP地址", "登录ＩＰ 地址", "ip"], Entry("网络", "IP 地址", False)),
        (["银行卡号", "您的银行卡信息"], Entry("金融账户", "银行账户", True)),
        (["精确地理位置信息", "GPS位置"], Entry("位置", "精确位置", True)),
        (["地理位置", "位置信息", "定位权限"], Entry("位置", "位置信息", False)),
        (["儿童姓名"], Entry("儿童信息", "不满十四周岁未成年人的信息", True)),
        (["宠物品种", "服务器地址", "信息"], None),
    ],
)
def test_default_table_groups_synonyms(items, expected):
    assert set(map(CategoryTable().find_entry, items)) == {expected}


def test_default_table_marks_each_kind_in_article_28():
    table = CategoryTable()
    for item in ("人脸信息", "宗教信仰", "身份证号", "病史", "银行账号", "行踪轨迹", "孩子的生日"):
        assert table.find_entry(item).is_sensitive


def test_custom_table_replaces_the_default(tmp_path):
    (tmp_path / "table.csv").write_text(HEADER + "宠物,品种,是,猫种、*犬种\n", encoding="utf-8-sig")
    table = CategoryTable(tmp_path / "table.csv")
    assert [table.find_entry(item) for item in ("工作犬种", "手机号")] == [Entry("宠物", "品种", True), None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("甲,乙\n", "expected a table with the columns"),
        ("category,item\n甲,乙\n", "line 2: .*column named sensitive"),
        (HEADER + "甲,乙,maybe,\n", "line 2: sensitive must be yes or no"),
        (HEADER + "甲,乙,no,丙\n丁,戊,no,丙\n", "line 3: '丙' already belongs to 甲/乙"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, content, message):
    (tmp_path / "table.csv").write_text(content, encoding="utf-8")
    with pytest.raises(TiankongError, match=message):
        CategoryTable(tmp_path / "table.csv")
