"""A reader gives what a person sees on the page, or marks the place where something was left out."""

import subprocess
import sys
import zipfile
import zlib

import pytest

from espy.documents import DocumentError, read_document
from tests.documents.making import write_drawn_pdf, write_sheet, write_word_body
from tests.documents.test_reading import html, text_of

pytest.importorskip("pypdfium2", reason="needs the docs extra")


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word(tmp_path, *paragraphs, numbering=None):
    body = "".join(f"<w:p>{each}</w:p>" for each in paragraphs)
    return text_of(write_word_body(tmp_path / "a.docx", body, numbering))


def changed(path, name, change):
    with zipfile.ZipFile(path) as package:
        parts = {each: package.read(each) for each in package.namelist()}
    parts[name] = change(parts[name].decode())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as package:
        for each, data in parts.items():
            package.writestr(each, data)
    return path


# Raised and lowered text

RAISED = '<w:vertAlign w:val="superscript"/>'
LOWERED = '<w:vertAlign w:val="subscript"/>'


def test_raised_and_lowered_text_in_html_never_joins_a_number(tmp_path):
    source = '10<sup>5</sup>, $40<span style="vertical-align: super">2</span>, CO<sub>2</sub>, 1<sup>st</sup>'
    assert text_of(html(tmp_path, source)) == "10^{5}, $40^{2}, CO₂, 1st"


def test_raised_and_lowered_text_in_word_never_joins_a_number(tmp_path):
    runs = run("10") + run("1", RAISED) + run("5", RAISED) + run(" x") + run("max", LOWERED)
    assert word(tmp_path, runs) == "10^{15} x_{max}"


def test_raised_text_on_a_slide_never_joins_a_number(tmp_path):
    import pptx

    deck = pptx.Presentation()
    paragraph = deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text_frame.paragraphs[0]
    paragraph.add_run().text = "10"
    power = paragraph.add_run()
    power.text = "5"
    power.font._element.set("baseline", "30000")
    deck.save(tmp_path / "a.pptx")
    assert text_of(tmp_path / "a.pptx") == "# 10^{5}"


def test_raised_text_in_a_cell_never_joins_a_number(tmp_path):
    from openpyxl.cell.rich_text import CellRichText, TextBlock
    from openpyxl.cell.text import InlineFont

    power = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "5"))
    assert "| E. coli | 10^{5} |" in text_of(
        write_sheet(tmp_path / "a.xlsx", [["a", "b"], ["E. coli", power]])
    )


def test_raised_text_in_a_shared_string_never_joins_a_number(tmp_path):
    import xlsxwriter  # It stores text as Excel does. It comes with python-pptx.

    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet().write_rich_string("A1", "10", workbook.add_format({"font_script": 1}), "5")
    assert "10^{5}" in text_of(tmp_path / "a.xlsx")


def test_raised_text_in_a_pdf_never_joins_a_number(tmp_path):
    drawing = "BT /F 12 Tf 50 700 Td (Up to 10) Tj /F 8 Tf 4 Ts (5) Tj /F 12 Tf 0 Ts ( cells) Tj ET"
    assert text_of(write_drawn_pdf(tmp_path / "a.pdf", drawing)) == "Up to 10^{5} cells"


# What is not a plain run of text


def test_words_equations_are_written_on_one_line(tmp_path):
    def part(name, text):
        return f"<m:{name}><m:r><m:t>{text}</m:t></m:r></m:{name}>"

    power = f"<m:sSup>{part('e', 'r')}{part('sup', '2')}</m:sSup>"
    equation = f"<m:oMath><m:f><m:num>{power}</m:num>{part('den', 'a+b')}</m:f></m:oMath>"
    assert word(tmp_path, run("The dose is ") + equation) == "The dose is (r^{2})/(a+b)"


def field(code, result):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end")
    )
    return f"{begin}{code}{separate}{result}{end}"


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        (f"<w:sdt><w:sdtPr/><w:sdtContent>{run('Ada')}</w:sdtContent></w:sdt>", "Ada"),
        (f"<w:ins>{run('30')}</w:ins><w:del><w:r><w:delText>60</w:delText></w:r></w:del>", "30"),
        (f"<w:moveFrom>{run('there')}</w:moveFrom><w:moveTo>{run('here')}</w:moveTo>", "here"),
        (field(run("IF ") + field(run("REF a"), run("inner")), run("May")) + run(" 1"), "May 1"),
        (run("$9", "<w:strike/>") + run(" $7"), "~~$9~~ $7"),
        (run("10") + run("5", '<w:position w:val="8"/>'), "10^{5}"),
        (
            '<w:r><w:sym w:font="Symbol" w:char="F0CE"/><w:sym w:font="Wingdings 2" w:char="F052"/></w:r>',
            "∈☑",
        ),
        (run("shown") + run(" hidden", "<w:vanish/>"), "shown"),
        ('<w:r><w:t>5 </w:t><w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t></w:r>', "5 μg"),
        ("<w:r><w:t>A</w:t><w:noBreakHyphen/><w:t>7</w:t></w:r>", "A-7"),
        (f"<w:r><w:pict><w:txbxContent><w:p>{run('Boxed')}</w:p></w:txbxContent></w:pict></w:r>", "Boxed"),
        ("<w:r><w:t>See </w:t><w:object/></w:r>", "See [embedded object]"),
        ('<w:r><w:t>Fine</w:t><w:commentReference w:id="1"/></w:r>', "Fine [comment]"),
    ],
)
def test_word_reads_as_it_is_shown(tmp_path, content, seen):
    assert word(tmp_path, content) == seen


def test_a_word_files_page_header_is_given_once(tmp_path):
    import docx

    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_paragraph("One")
    document.add_section()
    document.save(tmp_path / "a.docx")
    assert text_of(tmp_path / "a.docx") == "[page header: Draft]\n\nOne"


def test_a_slides_chart_is_a_table_of_its_values(tmp_path):
    import pptx
    from pptx.chart.data import CategoryChartData
    from pptx.enum.chart import XL_CHART_TYPE

    data = CategoryChartData()
    data.categories = ["May", "June"]
    data.add_series("Sales", (3, 4))
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_chart(XL_CHART_TYPE.LINE, 0, 0, 9, 9, data)
    deck.save(tmp_path / "a.pptx")
    assert text_of(tmp_path / "a.pptx") == (
        "# Slide 1\n\n[chart]\n\n|  | Sales |\n| --- | --- |\n| May | 3 |\n| June | 4 |"
    )


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("<math><mfrac><mi>a</mi><mn>2</mn></mfrac></math>", "(a)/(2)"),
        ("<del>$9</del> $7", "~~$9~~ $7"),
        ("<embed src=a.pdf><p>Re<wbr>funds", "[embedded object]\n\nRefunds"),
        ("<style>.c1{vertical-align:super}</style>10<span class='c0 c1'>5</span>", "10^{5}"),
        ("$10 <span hidden>$99</span>", "$10 [hidden] $99 [end of hidden]"),
        ("<math><mn>2</mn></math><span class=katex-html>2</span>", "2"),
        ("<table><tr><th><h3>A</h3><th>B<tr><td><td>1</table>", "| A | B |\n| --- | --- |\n|  | 1 |"),
        ("Sum <input value=1840> <input type=checkbox checked> paid", "Sum 1840 ☒ paid"),
        ("<img src=a.png><iframe title=Map></iframe>", "[picture] [frame: Map]"),
        ("<ol start=3 type=a><li>x<li value=9>y</ol>", "c. x\ni. y"),
    ],
)
def test_html_reads_as_it_is_shown(tmp_path, source, seen):
    assert text_of(html(tmp_path, source)) == seen


# Numbers of clauses

LEVEL = '<w:lvl w:ilvl="{}"><w:start w:val="1"/><w:numFmt w:val="{}"/><w:lvlText w:val="{}"/></w:lvl>'
CLAUSES = f"""
<w:abstractNum w:abstractNumId="1">
{LEVEL.format(0, "decimal", "%1.")}{LEVEL.format(1, "lowerLetter", "%1(%2)")}
</w:abstractNum>
<w:num w:numId="1"><w:abstractNumId w:val="1"/></w:num>
<w:num w:numId="2"><w:abstractNumId w:val="1"/>
<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>
"""


def clause(text, level=0, list_id=1, style="Normal"):
    numbering = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{list_id}"/></w:numPr>'
    return f'<w:pPr><w:pStyle w:val="{style}"/>{numbering}</w:pPr>{run(text)}'


def test_words_clauses_and_headings_keep_the_numbers_that_they_show(tmp_path):
    paragraphs = [
        *(clause("Term", style="Heading1"), clause("Start", 1), clause("End", 1), run("A remark.")),
        *(clause("Rent"), clause("Due", 1), clause("Annex", list_id=2)),
    ]
    assert word(tmp_path, *paragraphs, numbering=CLAUSES) == (
        "# 1. Term\n\n  1(a) Start\n  1(b) End\n\nA remark.\n\n2. Rent\n  2(a) Due\n7. Annex"
    )


# PDFs


def test_a_pdf_forms_entries_stand_after_their_labels(tmp_path):
    drawing = "BT /F 11 Tf 70 700 Td (Deposit:) Tj 0 -30 Td (Pets:) Tj 0 -30 Td (PIN:) Tj ET"
    fields = [
        "/FT/Tx/T(sum)/V(1840)/Rect[150 696 350 712]",
        "/FT/Btn/T(pets)/V/Yes/AS/Yes/AP<</N<</Yes 4 0 R>>>>/Rect[150 666 162 678]",
        "/FT/Tx/T(pin)/Ff 8192/V(9999)/Rect[150 636 350 652]",
        "/FT/Tx/T(tenant)/V(Ada)/Rect[150 100 350 116]",
    ]
    text = text_of(write_drawn_pdf(tmp_path / "a.pdf", drawing, fields=fields))
    assert text == "Deposit: 1840\nPets: ☒\nPIN:\ntenant: Ada"


def test_a_pdf_forms_choices_read_as_they_are_shown(tmp_path):
    fields = [
        "/FT/Btn/T(a)/V/Yes/AS/Yes/AP<</N<</Yes 4 0 R>>>>/Rect[50 696 62 708]",
        "/FT/Ch/Ff 131072/T(b)/Opt[[(SE)(Sweden)][(NO)(Norway)]]/V(NO)/Rect[150 696 350 712]",
    ]
    path = write_drawn_pdf(tmp_path / "a.pdf", "BT /F 11 Tf 70 700 Td (Lives in) Tj ET", fields=fields)
    assert text_of(path) == "☒ Lives in Norway"


def test_a_scanned_page_among_others_is_marked(tmp_path):
    path = write_drawn_pdf(tmp_path / "a.pdf", "BT /F 9 Tf 9 9 Td (One) Tj ET", "612 0 0 792 0 0 cm /Scan Do")
    assert [page.text for page in read_document(path)] == ["One", "[picture: this page has no text layer]"]


def test_lam_and_alef_keep_their_order_in_an_arabic_pdf(tmp_path):
    glyphs = "3 beginbfchar <41> <0645> <42> <06440627> <43> <0633> endbfchar"
    path = write_drawn_pdf(tmp_path / "a.pdf", "BT /F 12 Tf 50 700 Td (ABC) Tj ET", unicode=glyphs)
    assert text_of(path) == "سلام"


# Sheets


def test_a_merged_cell_is_in_each_of_its_rows(tmp_path):
    import openpyxl

    path = write_sheet(tmp_path / "a.xlsx", [["Team", "Name"], ["Core", "Ada"], [None, "Bo"]])
    workbook = openpyxl.load_workbook(path)
    workbook.active.merge_cells("A2:A3")
    workbook.save(path)
    assert text_of(path).endswith("| Core | Ada |\n| Core | Bo |")


def test_a_merged_cell_is_in_each_of_its_columns_and_a_placeholder_is_no_result(tmp_path):
    import xlsxwriter

    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("A1:C1", "Plans")
        sheet.write_row("A2", ["Item", "Basic", "Pro"])
        sheet.write_row("A3", ["Price", 5, "=B3*2"])
        sheet.write("A4", "SSO", workbook.add_format({"font_strikeout": True}))
        sheet.merge_range("B4:C4", "yes")
    assert text_of(tmp_path / "a.xlsx").endswith(
        "Plans\n\n| Item | Basic | Pro |\n| --- | --- | --- |\n| Price | 5 | =B3*2 |\n| ~~SSO~~ | yes | yes |"
    )


@pytest.mark.parametrize(
    "rows",
    [
        [["Name", "Team", None, "Boss", "Town"], ["Al", "IT", None, "Zed", "Oslo"], ["Bo", "HR"]],
        [["Line", "Q1", None, "Q1", "Q2"], ["Sales", 1, None, 2, 3], ["Other", 4]],
        [["Name", "Team", "Note"], ["Al", "IT", "lead"], [], ["Bo", "HR"], ["Cy", "HR"]],
    ],
)
def test_a_spacer_does_not_part_rows_from_their_labels(tmp_path, rows):
    assert text_of(write_sheet(tmp_path / "a.xlsx", rows)).count("\n| ---") == 1


def test_a_formula_with_no_saved_result_reads_as_the_formula(tmp_path):
    path = write_sheet(tmp_path / "a.xlsx", [["Net", "Gross"], [10, "=A2*1.2"]])
    assert text_of(path).endswith("| 10 | =A2*1.2 |")


@pytest.mark.parametrize(
    "rows",
    [
        [["Name", "Pay"], ["Ada", 1], [], ["Town", "Rent"], ["Oslo", 2]],
        [["Name", "Pay", None, "Town", "Rent"], ["Ada", 1, None, "Oslo", 2]],
    ],
    ids=["stacked", "side by side"],
)
def test_separate_tables_on_a_sheet_keep_their_own_headers(tmp_path, rows):
    assert text_of(write_sheet(tmp_path / "a.xlsx", rows)) == (
        "# Staff\n\n| Name | Pay |\n| --- | --- |\n| Ada | 1 |\n\n"
        "| Town | Rent |\n| --- | --- |\n| Oslo | 2 |"
    )


def test_a_blank_row_inside_a_table_does_not_split_it(tmp_path):
    rows = [["Name", "Pay"], ["Ada", 1], [], ["Bo", 2], ["Cy", 3]]
    assert text_of(write_sheet(tmp_path / "a.xlsx", rows)).endswith("| Ada | 1 |\n| Bo | 2 |\n| Cy | 3 |")


# Encodings


@pytest.mark.parametrize(
    ("label", "real", "text"),
    [("iso-8859-1", "cp1252", "5 €"), ("us-ascii", "cp1252", "“é”"), ("gb2312", "gbk", "镕")],
)
def test_an_encodings_label_means_what_it_means_to_a_browser(tmp_path, label, real, text):
    assert text_of(html(tmp_path, f"<meta charset={label}><p>{text}".encode(real))) == text


# Small files that would take much memory


def test_a_long_text_that_is_repeated_is_refused_before_it_is_built(tmp_path):
    source = f"<table><tr><td rowspan=60000>{'x' * 30_000}<td>1" + "<tr><td>1" * 60_000
    with pytest.raises(DocumentError, match="over the limit of 33,554,432 characters"):
        text_of(html(tmp_path, source))


def test_too_many_elements_are_refused_before_they_are_parsed(tmp_path):
    with pytest.raises(DocumentError, match="over 2,000,000 elements"):
        text_of(html(tmp_path, "<p>" * 2_000_001))
    path = write_word_body(tmp_path / "a.docx", "<w:p/>")
    changed(path, "word/document.xml", lambda xml: xml.replace("<w:p/>", "<w:p/>" * 3_000_000))
    with pytest.raises(DocumentError, match="over 3,000,000 elements"):
        text_of(path)


def test_a_sheet_that_is_wider_than_excel_allows_is_refused(tmp_path):
    path = write_sheet(tmp_path / "a.xlsx", [["a"]])
    changed(path, "xl/worksheets/sheet1.xml", lambda xml: xml.replace("</row>", "<c/>" * 20_000 + "</row>"))
    with pytest.raises(DocumentError, match="more rows or columns than Excel allows"):
        text_of(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_a_pdf_that_exhausts_memory_is_refused_and_the_program_goes_on(tmp_path):
    drawing = zlib.compress(b"10 10 m 20 20 l S\n" * 3_000_000).hex()
    path = write_drawn_pdf(tmp_path / "a.pdf", "DRAWING")
    packed = f"/Filter[/ASCIIHexDecode/FlateDecode]/Length {len(drawing)}>>stream\n{drawing}"
    path.write_text(path.read_text().replace("/Length 7>>stream\nDRAWING", packed))
    program = f"""
import resource
from espy.documents import DocumentError, read_document
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
try:
    list(read_document({str(path)!r}))
except DocumentError as error:
    print(error.reason)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("its page 1 is damaged, or takes over")
