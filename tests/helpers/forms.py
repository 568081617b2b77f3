"""Making the routed product take one of its forms, whatever the sizes."""

from lora_fx._routing import forms, products

FORMS = ["copies", "copies in blocks", "bags", "groups"]


def force(monkeypatch, form):
    monkeypatch.setattr(forms, "choose_form", lambda *_: form.split()[0])
    monkeypatch.setattr(forms, "needs_blocks", lambda *_: form != "copies")
    if form.startswith("copies"):  # whole weights too, as on an accelerator
        monkeypatch.setattr(products, "is_readable", lambda _: False)
