"""Uses the console as a person does: by the words on the page."""

from collections.abc import Mapping
from urllib.parse import urlencode

from harness import Broker
from playwright.sync_api import ConsoleMessage, Locator, Page, expect

AWKWARD = "</title></textarea>\"'><img src=x onerror=alert(1)> a/b?c#d%2F&e+ 注文 שלום"


class Console:
    def __init__(self, page: Page, broker: Broker) -> None:
        self.page, self.broker = page, broker
        self.faults: list[str] = []
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("request", lambda request: self.faults.extend(["markup"] * request.url.endswith("/x")))
        page.on("console", self.note)

    def note(self, message: ConsoleMessage) -> None:
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.faults.append(message.text)

    def open(self, path: str, **parameters: str) -> None:
        self.page.goto(f"{self.broker.url}/{path}?{urlencode(parameters)}")

    def sign_in(self, user: str, password: str) -> None:
        self.fill({"User name": user, "Password": password})
        self.finish("Sign in")

    def front(self) -> Locator:
        """The open dialog, or else the page."""
        return self.page.locator("body:not(:has(dialog[open])), dialog[open]")

    def press(self, name: str) -> None:
        self.front().get_by_role("button", name=name, exact=True).first.click()

    def fill(self, values: Mapping[str, str]) -> None:
        for label, value in values.items():
            labels = self.front().locator("label:visible", has_text=label)
            field = labels.locator("input, textarea, select").first
            if field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(value)
            else:
                field.fill(value)

    def finish(self, button: str) -> None:
        """Presses a button that leads to a new page."""
        with self.page.expect_event("load"):
            self.press(button)

    def submit(self, opener: str, values: Mapping[str, str], button: str) -> None:
        self.press(opener)
        self.fill(values)
        self.finish(button)

    def destroy(self, button: str, warning: str) -> None:
        self.press(button)
        self.sees(warning, "dialog[open]")
        self.finish(button)

    def sees(self, text: str, where: str = "main") -> None:
        expect(self.page.locator(where)).to_contain_text(text, use_inner_text=True)
