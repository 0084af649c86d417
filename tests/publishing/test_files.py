from coursekit.publishing.files import renew


def test_only_what_was_written_and_left_alone_is_ever_destroyed(tmp_path):
    place, aside, told = tmp_path / "site", tmp_path / "replaced", []

    def write(**files):
        renew(place, files.items(), record=tmp_path / "record.json", aside=aside, tell=told.append)

    write(page="1", edited="1", dropped="1", edited_and_dropped="1")
    for name in ("edited", "edited_and_dropped", "CNAME", "in_the_way"):
        (place / name).write_text(f"my {name}")
    write(page="2", edited="2", in_the_way="2")
    held = {path.name: path.read_text() for path in place.iterdir()}
    assert held == {"page": "2", "edited": "2", "in_the_way": "2", "CNAME": "my CNAME"}
    assert {path.read_text() for path in aside.iterdir()} == {"my edited", "my edited_and_dropped", "my in_the_way"}
    assert len(told) == 2
