"""Small files in each format, written as its specification has them. The benchmark of reading uses them too."""

import io
import json
import zipfile

from fpdf import FPDF
from PIL import Image

import kvpack

OFFICE = "http://schemas.openxmlformats.org"
RELATION = f"{OFFICE}/officeDocument/2006/relationships"
WORD = f'xmlns:w="{OFFICE}/wordprocessingml/2006/main" xmlns:m="{OFFICE}/officeDocument/2006/math" xmlns:r="{RELATION}"'
OPEN = " ".join(f'xmlns:{name}="urn:oasis:{name}"' for name in ("office", "text", "table", "style", "draw", "svg"))


def read(folder, name, data, **options):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return kvpack.read_document(folder / name, **options)


def saved(book, *options):
    """The bytes of anything that has a save method: a workbook, a deck, a Word file or a picture."""
    book.save(file := io.BytesIO(), *options)
    return file.getvalue()


def zip_of(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def links(*targets):
    """Each is a kind and a target, and has the target as its id."""
    own = "".join(f'<Relationship Id="{to}" Type="{RELATION}/{kind}" Target="{to}"/>' for kind, to in targets)
    return f"<Relationships>{own}</Relationships>"


def docx_of(body, embedded=None, **others):
    """others are parts by their kind, such as styles. embedded has files by their names."""
    embedded = embedded or {}
    targets = [(kind, f"{kind}.xml") for kind in others] + [("aFChunk", name) for name in embedded]
    return zip_of(
        {
            "_rels/.rels": links(("officeDocument", "word/main.xml")),
            "word/main.xml": f"<w:document {WORD}><w:body>{body}</w:body></w:document>",
            "word/_rels/main.xml.rels": links(*targets),
            **{f"word/{kind}.xml": f"<w:{kind} {WORD}>{xml}</w:{kind}>" for kind, xml in others.items()},
            **{f"word/{name}": data for name, data in embedded.items()},
        }
    )


def run(text, look=""):
    return f"<w:r><w:rPr>{look}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(*runs, settings=""):
    return f"<w:p><w:pPr>{settings}</w:pPr>{''.join(each if each[0] == '<' else run(each) for each in runs)}</w:p>"


def word_table(*rows):
    """A cell is its text, or its settings and its text."""

    def cell(own):
        settings, text = ("", own) if isinstance(own, str) else own
        return f"<w:tc><w:tcPr>{settings}</w:tcPr>{text if text[:1] == '<' else paragraph(run(text))}</w:tc>"

    return "<w:tbl>" + "".join(f"<w:tr>{''.join(map(cell, row))}</w:tr>" for row in rows) + "</w:tbl>"


def open_of(kind, body, styles=""):
    content = f"<office:automatic-styles>{styles}</office:automatic-styles>"
    content += f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
    mimetype = f"application/vnd.oasis.opendocument.{kind}"
    return zip_of({"mimetype": mimetype, "content.xml": f"<office:document {OPEN}>{content}</office:document>"})


def xlsx_of(rows):
    book = f'<workbook xmlns:r="{RELATION}"><sheets><sheet name="Sheet" r:id="1.xml"/></sheets></workbook>'
    return zip_of(
        {
            "_rels/.rels": links(("officeDocument", "xl/book.xml")),
            "xl/book.xml": book,
            "xl/_rels/book.xml.rels": links(("worksheet", "1.xml")),
            "xl/1.xml": f"<worksheet><sheetData>{rows}</sheetData></worksheet>",
        }
    )


def pptx_of(texts):
    ids = "".join(f'<sldId id="{at}" r:id="{at}.xml"/>' for at in range(len(texts)))
    slide = "<sld><cSld><spTree><sp><txBody><p><r><t>{}</t></r></p></txBody></sp></spTree></cSld></sld>"
    return zip_of(
        {
            "_rels/.rels": links(("officeDocument", "ppt/main.xml")),
            "ppt/main.xml": f'<presentation xmlns:r="{RELATION}"><sldIdLst>{ids}</sldIdLst></presentation>',
            "ppt/_rels/main.xml.rels": links(*(("slide", f"{at}.xml") for at in range(len(texts)))),
            **{f"ppt/{at}.xml": slide.format(text) for at, text in enumerate(texts)},
        }
    )


def epub_of(*chapters, **others):
    """The manifest and the archive have the chapters backwards, and only the spine has them in order."""
    numbers = range(len(chapters))
    items = "".join(f'<item id="{at}" href="c%20{at}.xhtml"/>' for at in reversed(numbers))
    spine = "".join(f'<itemref idref="{at}"/>' for at in numbers)
    page = '<html xmlns="x"><head><title/><link rel="stylesheet" href="css"/></head><body>{}</body></html>'
    return zip_of(
        {
            "META-INF/container.xml": '<container><rootfile full-path="book/a.opf"/></container>',
            "book/a.opf": f"<package><title>Tides</title><manifest>{items}</manifest><spine>{spine}</spine></package>",
            **{f"book/c {at}.xhtml": page.format(chapters[at]) for at in reversed(numbers)},
            **{name if "/" in name else f"book/{name}": data for name, data in others.items()},
        }
    )


def notebook_of(*cells):
    return json.dumps({"cells": cells, "nbformat": 4})


def pdf_of(*pages, password=None):
    """A page is its lines, or None for a scan. A line that starts with # is bookmarked."""
    pdf = FPDF()
    pdf.set_font("helvetica")
    if password is not None:
        pdf.set_encryption(owner_password="owner", user_password=password)
    for lines in pages:
        pdf.add_page()
        if lines is None:
            pdf.image(Image.new("L", (40, 40), 128), w=150)
        for line in lines or ():
            if line.startswith("#"):
                pdf.start_section(line[1:])
            pdf.cell(text=line.lstrip("#"), new_x="LMARGIN", new_y="NEXT")
    return bytes(pdf.output())


def drawn_pdf(*pages, settings="", catalogue="", resources="", more=()):
    """A page is its content stream. /A is Helvetica and /S Symbol. settings go into each page's dictionary."""
    fonts = "/A<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
    fonts += "/S<</Type/Font/Subtype/Type1/BaseFont/Symbol>>"
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalogue}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for content in pages:
        own = (
            f"/MediaBox[0 0 600 800]/Resources<</Font<<{fonts}>>{resources}>>/Contents {len(objects) + 2} 0 R{settings}"
        )
        objects += [f"<</Type/Page/Parent 2 0 R{own}>>", f"<</Length {len(content)}>>stream\n{content}\nendstream"]
    file, table = io.BytesIO(), "0000000000 65535 f \n"
    file.write(b"%PDF-1.7\n")
    for number, text in enumerate(objects := [*objects, *more], 1):
        table += f"{file.tell():010} 00000 n \n"
        file.write(f"{number} 0 obj\n{text}\nendobj\n".encode("cp1252"))
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{file.tell()}\n%%EOF"
    return file.getvalue() + f"xref\n0 {len(objects) + 1}\n{table}{trailer}".encode()


def text_at(x, y, text, size=10, font="A"):
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET\n"


def lines_at(x, y, lines, step=12):
    return [text_at(x, y - step * at, line) if line else "" for at, line in enumerate(lines)]
