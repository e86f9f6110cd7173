// Indexing rates, unit cells, orientations and completeness, from a CrystFEL stream or hitfinder's own lattices.

const CELL_PARAMETERS = ["a", "b", "c", "α", "β", "γ"];
const VERDICT_LABELS = { hit: "hits", maybe: "maybes", miss: "misses", other: "without a verdict here" };

class IndexingSection {
  constructor(section) {
    this.section = section;
    this.source = createElement("small");
    this.outlook = createElement("p", { id: "outlook", className: "outlook" });
    this.notes = createElement("p", { className: "notice", hidden: true });
    const cards = createElement("div", { className: "cards" });
    const smallCards = createElement("div", { className: "cards small" });
    const heading = createElement("h3", {}, "Is there enough data?", this.source);
    const latticeCards = createElement("div", { className: "cards lattices" });
    this.groupSelect = createElement("select", { id: "lattice-group", onchange: () => this.drawGroup() });
    this.groupOutlook = createElement("span", { className: "muted" });
    const groupLabel = createElement("label", {}, "Orientations and cells of ", this.groupSelect);
    this.groupControls = createElement("p", { className: "controls", hidden: true }, groupLabel, this.groupOutlook);
    section.append(heading, this.outlook, this.notes, cards, this.groupControls, latticeCards, smallCards);
    this.lattices = new Card(latticeCards, "lattices", "Lattices", "table");
    this.orientations = new HeatMap(latticeCards, "orientations", "Preferred orientation");
    this.rates = new Card(cards, "indexed", "Indexing rate");
    this.completeness = new Chart(cards, "completeness", "Completeness");
    this.multiplicity = new Chart(cards, "multiplicity", "Multiplicity");
    this.cells = CELL_PARAMETERS.map((name, i) => new Chart(smallCards, `cell-${i}`, name));
  }

  /** Draw `indexing`, the result of IndexingMonitor.build_plot_data, or hide the section if it is null. */
  draw(indexing) {
    this.section.hidden = !indexing;
    if (!indexing) return;
    this.indexing = indexing;
    const { rates = {}, completeness } = indexing;
    setText(this.source, indexing.stream ?? "");
    setText(this.outlook, indexing.unreadable ?? indexing.outlook);
    const notes = [
      indexing.caught_up === false && "Only the start of the stream has been read so far.",
      indexing.damaged && `${formatCount(indexing.damaged, "damaged chunk")} left out.`,
      completeness?.assumed &&
        `Merged in ${completeness.laue_class}, the lattice's own symmetry. A crystal of lower symmetry needs more data.`,
      completeness?.crystals < indexing.crystals &&
        `${formatCount(indexing.crystals - completeness.crystals, "crystal")} with another cell left out of the completeness.`,
    ].filter(Boolean);
    this.notes.hidden = !notes.length;
    setText(this.notes, notes.join(" "));

    const rows = Object.entries(rates).filter(([, [triedCount]]) => triedCount);
    this.rates.setVisible(rows.length, formatCount(indexing.crystals ?? 0, "crystal"));
    this.rates.drawTable(
      ["frames", "tried", "indexed", "rate"],
      rows.map(([verdict, [triedCount, indexedCount]]) => [
        VERDICT_LABELS[verdict],
        formatInteger(triedCount),
        formatInteger(indexedCount),
        formatFraction(indexedCount / triedCount),
      ]),
    );
    this.drawShells(completeness);
    this.drawLattices(indexing.lattices);
    this.drawGroup();
  }

  /** Draw the table of `lattices`, with a row for all frames and for each group, and update the group selector. */
  drawLattices(lattices) {
    const groups = Object.entries(lattices?.groups ?? {});
    const values = ["", ...groups.map(([label]) => label)];
    const { groupSelect } = this;
    if (values.length !== groupSelect.length || values.some((value, i) => value !== groupSelect[i].value)) {
      const selected = groupSelect.value;
      groupSelect.replaceChildren(...values.map((value) => new Option(value || "all frames", value)));
      groupSelect.value = values.includes(selected) ? selected : "";
    }
    this.groupControls.hidden = !groups.length;
    if (!this.lattices.setVisible(lattices, "found by hitfinder")) return;
    const formatRow = ([label, group]) => [
      label,
      formatFraction(group.indexed / group.searched),
      formatInteger(group.crystals),
      group.crystals_per_minute === null ? "–" : formatRounded(group.crystals_per_minute),
      formatFraction(group.multiple / group.indexed),
      formatFraction(group.completeness_share ?? NaN),
      group.target_s === 0 ? "reached" : group.target_s ? formatDuration(group.target_s) : "–",
    ];
    this.lattices.drawTable(
      ["frames", "indexed", "crystals", "per minute", "2+ lattices", "complete", "target in"],
      [["all", lattices.overall], ...groups].map(formatRow),
    );
  }

  /** Draw the orientation map and the cell histograms of the selected group. */
  drawGroup() {
    const { lattices } = this.indexing;
    const label = this.groupSelect.value;
    const group = label ? lattices.groups[label] : lattices?.overall;
    setText(this.groupOutlook, label && group.outlook);
    drawOrientations(this.orientations, group?.crystals && group.orientation);
    const cells = (group ?? this.indexing).cells ?? [];
    this.cells.forEach((chart, i) => {
      if (!chart.setVisible(cells[i], cells[i] && `${cells[i].median.toFixed(2)}${i < 3 ? " Å" : "°"}`)) return;
      const { edges, counts } = cells[i];
      const axes = { space: 42, format: (value) => String(Number(value.toFixed(2))) };
      chart.draw([{ label: "crystals", colour: "accent", steps: true }], [edges, [...counts, 0]], axes);
    });
  }

  /** Each of `completeness.shells` is [resolution in Å, possible reflections, measured reflections, measurements]. */
  drawShells(completeness) {
    const shells = completeness?.shells ?? [];
    const [possibleCount, measuredCount, measurementCount] = [1, 2, 3].map((i) => sum(shells.map((shell) => shell[i])));
    this.multiplicity.setVisible(completeness, `${formatRounded(measurementCount / (measuredCount || 1))} overall`);
    const subtitle = `${formatFraction(measuredCount / possibleCount)} in ${completeness?.symmetry}`;
    if (!this.completeness.setVisible(completeness, subtitle)) return;
    const shellIndices = shells.map((_, i) => i);
    const axes = {
      label: "shell to",
      isInteger: true,
      format: (i) => (shells[i] ? `${shells[i][0].toFixed(2)} Å` : ""),
    };
    const createBars = (label) => [{ label, colour: "accent", bars: true }];
    const percentages = shells.map(([, possible, measured]) => (100 * measured) / possible);
    const multiplicities = shells.map(([, , measured, measurements]) => measurements / (measured || 1));
    this.completeness.draw(createBars("measured"), [shellIndices, percentages], { ...axes, maxY: 100 }, formatPercentage);
    this.multiplicity.draw(createBars("measurements"), [shellIndices, multiplicities], axes);
  }
}
