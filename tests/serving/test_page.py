"""The page at /, in a real browser. The model is the real small one, since a random one cites nothing."""

import re
import shutil

import pytest
from fpdf import FPDF

import kvpack
from tests.serving.conftest import on_a_thread

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.real, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]
KEY, MARKUP = "k" * 16, "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "docs/city").mkdir(parents=True)
    (pdf := FPDF()).set_font("helvetica")
    for text in ("The harbour opens in May.", "The captain of the ferry is Idra Vell."):
        pdf.add_page()
        pdf.cell(text=text)
    pdf.output(folder / "docs/ferry.pdf")
    (folder / f"docs/city/{MARKUP}.txt").write_text(f"The driver of the tram is Osk. {MARKUP}")
    (folder / "docs/city/mayor.html").write_text("<p>The mayor is Ilse.</p><script>alert(1)</script>")
    (folder / "docs/broken.docx").write_text("no")
    options = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--api-key", KEY, "--max-new-tokens", "24", "--port", "0"]
    with on_a_thread(["serve", str(folder / "docs"), *options, "--feedback", str(folder / "wrong")]) as (_, _, url):
        yield url, folder


@pytest.fixture
def page(served):
    faults = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_context().new_page()
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("pageerror", faults.append)
        page.on("request", lambda request: served[0] in request.url or faults.append(request.url))
        expect.set_options(timeout=60_000)
        page.goto(served[0])
        for key in ("wrong", KEY):
            expect(page.get_by_label("Key", exact=True)).to_be_focused()
            page.get_by_label("Key", exact=True).fill(key)
            with page.expect_response("**/v1/documents"):
                page.keyboard.press("Enter")
        expect(page.get_by_role("option")).to_have_text(["All documents", "city/"])
        yield page
    assert faults == []


def ask(page, question):
    """By the keyboard alone."""
    expect(page.get_by_label("Question")).to_be_focused()
    page.keyboard.type(f"{question}\n")
    expect(card := page.locator(".answer").last).to_have_attribute("aria-busy", "false")
    return card


def test_an_answer_leads_to_its_passage_and_its_page(page):
    card = ask(page, "Who is the captain of the ferry?")
    expect(card.locator(".text")).to_contain_text("Idra Vell")
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
    expect(card.get_by_role("link", name="ferry.pdf, page 2")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_text("The captain of the ferry is Idra Vell.")
    with page.expect_popup() as opened:
        page.get_by_role("button", name="Open the original").click()
    opened.value.wait_for_url(re.compile("blob:.*#page=2"))
    assert opened.value.evaluate("document.contentType") == "application/pdf"
    page.keyboard.press("Escape")
    page.get_by_label("Question").focus()
    with page.expect_request("**/v1/chat/completions") as sent:
        ask(page, "And when does it open?")
    assert [each["role"] for each in sent.value.post_data_json["messages"]] == ["user", "assistant", "user"]


def test_a_folder_limits_the_search_and_a_wrong_answer_is_kept(page, served):
    page.get_by_label("Folder to ask").select_option("city/")
    page.get_by_label("Question").focus()
    expect(card := ask(page, "Who is the captain on board?")).to_have_class("answer declined")
    card.get_by_role("button", name="This is wrong").click()
    page.get_by_label("The right answer").fill("Idra Vell")
    page.keyboard.press("Enter")
    expect(card).to_contain_text("Kept in the server's file")
    assert [each.answers for each in kvpack.read_questions(served[1] / "wrong")] == [("Idra Vell",)]


def test_an_unsupported_answer_looks_different_and_stays_text(page):
    def spoil(route):
        body = route.fetch().text().replace('"unsupported":[]', '"unsupported":["1987"]')
        route.fulfill(body=body.replace('"content":""', f'"content":"{MARKUP}"', 1))

    usual = ask(page, "Who is the driver of the tram?").evaluate("card => getComputedStyle(card).backgroundColor")
    page.route("**/v1/chat/completions", spoil)
    expect(card := ask(page, "Who is the mayor?")).to_contain_text("Unsupported: what was read does not have 1987")
    expect(card).not_to_have_css("background-color", usual)
    expect(card.locator(".text")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_documents_show_their_states_on_a_phone(page, scheme):
    page.set_viewport_size({"width": 340, "height": 640})
    page.emulate_media(color_scheme=scheme)
    expect(page.locator("body")).to_have_css("color", "rgb(28, 32, 36)" if scheme == "light" else "rgb(230, 233, 237)")
    page.get_by_role("button", name="Documents").click()
    expect(page.get_by_role("row", name="broken.docx")).to_contain_text("failed: broken.docx is damaged")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#text")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)
    assert page.evaluate("[...document.querySelectorAll('html, dialog')].every(e => e.scrollWidth <= e.clientWidth)")


def test_a_link_from_a_client_opens_the_passage_and_html_is_only_downloaded(page, served):
    page.goto(f"{served[0]}/#document=city%2Fmayor.html&quote=is+Ilse")
    expect(page.locator("mark")).to_have_text("is Ilse")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the original").click()
    assert download.value.suggested_filename == "mayor.html" and "<script>" in download.value.path().read_text()
