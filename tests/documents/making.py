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
