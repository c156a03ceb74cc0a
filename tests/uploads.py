"""Sume's ways to upload, as a program writes them by hand. Each gives the file's link."""

FACTS = {"content_type": "image/png", "size_bytes": 5, "filename": "photo.png"}


def by_ticket(caller, content, storage=None, name="photo.png"):
    ticket = _ask(caller, "/v1/files/generate-upload-url", name)
    headers = ticket["upload_headers"]
    (storage or caller).request("PUT", ticket["upload_url"], content=content, headers=headers)
    return ticket["public_url"]


def by_streamed_ticket(caller, content, name="photo.png"):
    ticket = _ask(caller, "/v1/files/generate-upload-url", name)
    headers = {**ticket["upload_headers"], "content-length": "5"}
    stream = caller.stream(content[:2], content[2:])
    caller.request("PUT", ticket["upload_url"], content=stream, headers=headers)
    return ticket["public_url"]


def as_asset(caller, content, name="photo.png"):
    data = _ask(caller, "/v1/assets/upload-url", name)
    caller.request("PUT", data["upload"]["url"], content=content, headers=data["upload"]["headers"])
    done = caller.post(f"/v1/assets/{data['asset']['id']}/complete", json={"size_bytes": 5})
    return done.json()["data"]["asset"]["url"]


def directly(caller, content, name="photo.png"):
    headers = {"content-type": "image/png"}
    reply = caller.post(f"/v1/files/upload?filename={name}", content=content, headers=headers)
    return reply.json()["data"]["public_url"]


def _ask(caller, path, name):
    return caller.post(path, json=FACTS | {"filename": name}).json()["data"]


WAYS = (by_ticket, by_streamed_ticket, as_asset, directly)
