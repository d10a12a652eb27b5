"""Makes small PDF, Word, PowerPoint and Excel files."""


def write_pdf(path, pages, bookmarks=()):
    """`pages` are texts in ASCII. `bookmarks` are `(title, page)`, each nested in the one before."""
    first_bookmark = 5 + 2 * len(pages)
    kids = " ".join(f"{5 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R/Outlines 4 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        f"<</First {first_bookmark} 0 R>>" if bookmarks else "<<>>",
    ]
    for text in pages:
        lines = "".join(f"({line}) ' " for line in text.splitlines())
        stream = f"BT /F 9 Tf 12 TL 30 780 Td {lines}ET"
        page = "/Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<<{page}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream")
    for number, (title, page) in enumerate(bookmarks, 1):
        child = f"/First {len(objects) + 2} 0 R" if number < len(bookmarks) else ""
        objects.append(f"<</Title({title})/Dest[{3 + 2 * page} 0 R/Fit]{child}>>")
    return _write_objects(path, objects)


def _write_objects(path, objects):
    with open(path, "wb") as file:
        file.write(b"%PDF-1.4\n")
        offsets = []
        for number, body in enumerate(objects, 1):
            offsets.append(f"{file.tell():010} 00000 n \n")
            file.write(f"{number} 0 obj\n{body}\nendobj\n".encode())
        size = len(objects) + 1
        trailer = f"trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{file.tell()}\n%%EOF\n"
        file.write(f"xref\n0 {size}\n0000000000 65535 f \n{''.join(offsets)}{trailer}".encode())
    return path


def write_word(path):
    import docx

    document = docx.Document()
    document.add_heading("Plans", 1)
    document.add_heading("Annual", 2)
    paragraph = document.add_paragraph("Refunds take ")
    paragraph.add_run("thirty").bold = True
    paragraph.add_run(" days for plan_b.")
    document.add_paragraph("# of seats is free.")
    table = document.add_table(3, 3)
    for row, texts in zip(table.rows, ["Tier Code Price", "Gold 007 a|b", "- 008 9"], strict=True):
        for cell, text in zip(row.cells, texts.split(), strict=True):
            cell.text = text.strip("-")
    table.cell(1, 0).merge(table.cell(2, 0))
    document.save(path)
    return path


def write_slides(path):
    import pptx

    deck = pptx.Presentation()
    first = deck.slides.add_slide(deck.slide_layouts[1])
    first.shapes.title.text = "Roadmap"
    first.placeholders[1].text = "Ship in May.\vRest in June."
    first.notes_slide.notes_text_frame.text = "Mention the zebra."
    deck.slides.add_slide(deck.slide_layouts[6])
    third = deck.slides.add_slide(deck.slide_layouts[6])
    third.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped walrus."
    table = third.shapes.add_table(2, 2, 0, 0, 9, 9).table
    for number, text in enumerate(["Team", "Size", "Core", "4"]):
        table.cell(*divmod(number, 2)).text = text
    deck.save(path)
    return path


def write_sheet(path, rows, formats=None):
    """`formats` maps a cell's name to its number format."""
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active.title = "Staff"
    for row in rows:
        workbook.active.append(row)
    for name, code in (formats or {}).items():
        workbook.active[name].number_format = code
    workbook.create_sheet("Empty")
    workbook.save(path)
    return path


def write_word_body(path, body, numbering=None):
    """`body` and `numbering` are Word's XML, with the prefixes w and m."""
    import docx

    names = docx.oxml.ns.nsdecls("w", "m")
    document = docx.Document()
    document.element.body[:] = list(docx.oxml.parse_xml(f"<w:body {names}>{body}</w:body>"))
    if numbering:
        lists = docx.oxml.parse_xml(f"<w:numbering {names}>{numbering}</w:numbering>")
        document.part.numbering_part.element[:] = list(lists)
    document.save(path)
    return path


def write_drawn_pdf(path, *drawings, fields=(), unicode=""):
    """A page for each of `drawings`, in PDF's own operators, with the font /F and the picture /Scan.

    `fields` are the form's dictionaries, on the first page. `unicode` maps the font's codes to characters.
    """

    def stream(data, head=""):
        return f"<<{head}/Length {len(data)}>>stream\n{data}\nendstream"

    widgets = " ".join(f"{6 + n} 0 R" for n in range(len(fields)))
    first_page = 6 + len(fields)
    kids = " ".join(f"{first_page + 2 * n} 0 R" for n in range(len(drawings)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{widgets}]>>>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(drawings)}>>",
        f"<</Type/Font/Subtype/Type1/BaseFont/Helvetica{'/ToUnicode 4 0 R' if unicode else ''}>>",
        stream(f"1 begincodespacerange <00> <FF> endcodespacerange {unicode}"),
        stream("x", "/Subtype/Image/Width 1/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8"),
        *(f"<</Type/Annot/Subtype/Widget{field}>>" for field in fields),
    ]
    for drawing in drawings:
        resources = "/Resources<</Font<</F 3 0 R>>/XObject<</Scan 5 0 R>>>>"
        page = f"/Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{resources}/Annots[{widgets}]"
        objects += [f"<<{page}/Contents {len(objects) + 2} 0 R>>", stream(drawing)]
        widgets = ""
    return _write_objects(path, objects)
