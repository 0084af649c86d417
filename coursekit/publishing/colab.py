# FORWARD


def setup(app: object) -> dict[str, bool]:
    return {"parallel_read_safe": True}
