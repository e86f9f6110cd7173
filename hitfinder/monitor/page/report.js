// Draws the data that is embedded in report.html.

const GALLERY_CATEGORIES = {
  best: ["Best hits", "those with the most spots"],
  weakest: ["Borderline, kept", "the hits and maybes of lowest score"],
  nearest: ["Borderline, vetoed", "the misses of highest score; if these show crystals, raise --blank-share"],
};

/** Each of `items` is an encoded GalleryItem, whose category and image have the keys "shelf" and "picture". */
async function drawGallery(section, items) {
  for (const [category, [title, subtitle]] of Object.entries(GALLERY_CATEGORIES)) {
    const categoryItems = items.filter((item) => item.shelf === category);
    if (!categoryItems.length) continue;
    const cards = createElement("div", { className: "cards" });
    section.append(createElement("h3", {}, title, createElement("small", {}, subtitle)), cards);
    for (const [i, { caption, picture: image }] of categoryItems.entries()) {
      const card = new Card(cards, `${category}-${i}`, `${caption.verdict}: ${describeFrame(caption)}`);
      card.setVisible(true);
      card.plot.before(createElement("p", { className: "name muted" }, `index ${caption.index} · ${formatFrameName(caption)}`));
      const viewer = new Viewer(card.container, card.plot, { Peaks: true, Predicted: true, Rings: true });
      await viewer.showImage(await DisplayImage.decode(image), caption);
    }
  }
}

async function drawReport({ plots: plotData, images, gallery, indexing }) {
  new IndexingSection($("indexing")).draw(indexing);
  const plots = new Plots($("rates"), $("plots"));
  plots.drawRates(plotData);
  plots.drawTotals(plotData);
  for (const [name, image] of Object.entries(images)) await plots.drawImage(name, image);
  await drawGallery($("gallery"), gallery);
  document.body.dataset.drawn = "";
}

drawReport(JSON.parse($("data").textContent));
