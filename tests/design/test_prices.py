import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import design
from coursekit.design.amounts import Unit, amount
from coursekit.errors import InputError


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "prices.csv"
    path.write_bytes(text.encode(encoding))
    return design.read_prices(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("item,price,watts\nswitch,25000.5,900\nmultimode-fibre,40,\n", "utf-8"),
        (
            'Quote\r\n\r\nITEM,Unit Price,Watts\r\nSwitch,"$25,000.50",900\r\nMultimode Fiber,$40,\r\nTotal,1,\r\n',
            "utf-8-sig",
        ),
        ("Item;Price (EUR);Watts\nswitch;25.000,50 €;900\nmultimode fibre;40,00 €;\n", "cp1252"),
        ("item\tprice\twatts\nswitch\t25000.5\t900\nmultimode-fibre\t40\t\n", "utf-16"),
    ],
)
def test_a_list_reads_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == design.Prices({"switch": 25000.5, "multimode-fibre": 40}, {"switch": 900})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("item,price\nswich,1\n", "line 2: unknown item 'swich'. Did you mean switch"),
        ("item,price\nswitch,-1\n", "line 2: price: it must be a number from 0"),
        ("item,price\nswitch,cheap\n", "line 2: price: it must be a number"),
        ("item,price\nswitch,1\nswitch,2\n", "line 3: price: switch is listed twice"),
        ("item,price\n,1\n", "line 2: item is empty"),
        ("item,price,version\nswitch,1,2\n", "version 2"),
        ("item,colour\nswitch,red\n", "needs an item column"),
        ("item,price\nswitch,25.000\n", "line 2: price: 25.000 could be 25 or 25000"),
        ("item,price\nswitch,$25.000\n", "could be 25 or 25000"),
        ("item;Price (k€)\nswitch;1.250\n", "price_k: 1.250 could be"),
        ("item,Price per port\nswitch,500\n", "'Price per port' has a unit that is not understood"),
        ("item,Price ($/m)\nmultimode-fibre,5\n", "'Price .*/m.' has a unit"),
        ("item,price\nmultimode-fibre,$5/m\n", "price: it must be a number for one item"),
        ("item,price\nswitch,20-25k\n", "price: it must be a number"),
        ("item,price,unit\nswitch,500,per port\n", "the unit column says 'per port'"),
        ("item,price,Power (BTU/h)\nswitch,1,3000\n", "'Power .BTU/h.' has a unit"),
        ("item,price,Power\nswitch,25000,0.9\n", "power: 0.9 could be watts or kilowatts"),
        ("item,price,Draw\nswitch,25000,900 W\n", "'Draw' may give the watts"),
        ("item,Amount,watts\nswitch,25000,900\n", "'Amount' may give the price"),
        ("item,qty,cost\nswitch,48,1200000\n", "'cost' may give the price"),
        ("item,List price,Net price\nswitch,2,1\n", "'List price' and 'Net price' both give the price"),
        ("item,price,discount\nswitch,25000,30%\n", "the discount column"),
        ("item,price\nswitch,$25000\nnic,900 €\n", "line 3: price: it has both USD and EUR"),
        ("item,Price (€)\nswitch,$25000\n", "both EUR and USD"),
        ("item,price,currency\nswitch,25000,USD\nnic,900,GBP\n", "both USD and GBP"),
        pytest.param("item,price\n" + "switch,1\n" * 200_000, "too large", id="large"),
    ],
)
def test_a_bad_list_is_explained(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, text)


def test_an_exported_bill_reads_back_and_only_edits_become_the_users(tmp_path):
    cluster = design.build(1024)
    edited = cluster.but(prices=read(tmp_path, cluster.to_csv().replace("switch,48,32000", "switch,48,30000")))
    assert edited.cost == cluster.cost - 48 * 2000
    assert [line.item for line in edited.bill if "user" in (line.price_source, line.watts_source)] == ["switch"]


def test_a_note_stays_text_in_a_spreadsheet():
    cluster = design.build(64, prices=design.Prices(notes={"switch": '=1+1, "net"'}))
    rows = {row["item"]: row for row in csv.DictReader(io.StringIO(cluster.to_csv()))}
    assert rows["switch"]["note"] == '\'=1+1, "net"'


def test_the_mark_goes_once_every_figure_is_the_users():
    cluster = design.build(1024)
    own = {line.item: 7 for line in cluster.bill}
    assert "* illustrative" in str(cluster)
    assert "* illustrative" not in str(cluster.but(prices=design.Prices(own, own)))


@pytest.mark.parametrize(
    "text",
    [
        "Item,Price (k$),Power\nswitch,25,900",
        "Item,Price [kEUR],Power (kW)\nswitch,25,0.9",
        "Item,Unit cost ($M),TDP (W)\nswitch,0.025,900",
        "Item,Price ($'000),Watts (kW)\nswitch,25,0.9",
        "Item,price_usd_thousands,power_kw\nswitch,25,0.9",
        "Item,Price,Max power\nswitch,25.000 €,900 W",
        "Item;Price (€);Power consumption\nswitch;25.000;0,9 kW",
        "Item;Price;Power (W)\nswitch;25.000,- €;900",
        "Item;Price;W\nswitch;CHF 25'000.00;900",
        "Item;Price;Watts\nswitch;$25,000;900",
        "Item;Price;Watts\nswitch;25\u202f000 €;900",
        'Item,Price,Watts\nswitch,"25,000",900',
        "Item,Price each,Watts\nswitch,$25k,900W",
        "Item,Price (k£),Watts\nswitch,£0.025m,900",
        "All prices in k$\n\nItem,Price,Watts\nswitch,25,900",
        "Item,Price,Currency,Watts\nswitch,25,kUSD,900",
        "Item,Qty,Unit,Unit price,Total price,Watts,Power,Price date,Lead time\n"
        "switch,2,each,25000,50000,900,1800,2026,6",
    ],
)
def test_units_and_scales_are_read(tmp_path, text):
    assert read(tmp_path, text) == design.Prices({"switch": 25_000}, {"switch": 900})


def test_one_figure_shows_the_decimal_mark_of_its_column(tmp_path):
    assert read(tmp_path, "item;price\nswitch;25.000\nnic;900,50").each == {"switch": 25_000, "nic": 900.5}
    assert read(tmp_path, "item,price\nswitch,25.125\nnic,900.5").each == {"switch": 25.125, "nic": 900.5}
    assert read(tmp_path, "item,price,watts\nnic,900,2.125").watts == {"nic": 2.125}
    assert read(tmp_path, design.build(64, prices=design.Prices({"nic": 3.125})).to_csv()).each["nic"] == 3.125


def test_yen_are_not_added_to_illustrative_dollars(tmp_path):
    with pytest.raises(InputError, match=r"your prices are in JPY.* Give a price for .*gpu"):
        design.build(64, prices=read(tmp_path, "item,Price (¥)\nswitch,4000000"))
    bill = design.build(64).bill
    prices = read(tmp_path, "item,Price (JPY)\n" + "".join(f"{line.item},7\n" for line in bill))
    assert design.build(64, prices=prices).cost == 7 * sum(line.quantity for line in bill)


@given(
    cents=st.integers(0, 10**11), marks=st.sampled_from([",.", ".,", " ,", "'."]), sign=st.sampled_from(["$", "€", ""])
)
def test_a_sum_reads_back_in_any_convention(cents, marks, sign):
    written = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert amount(f"{written} {sign}", "price", Unit())[0] == cents / 100
