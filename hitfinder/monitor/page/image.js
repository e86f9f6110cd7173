// Decodes a DisplayImage (monitor/display_image.py), and renders it to one canvas per panel.

const MASKED_BIT = 128;
const MASK_COLOUR = [214, 64, 159];

const packRgba = ([red, green, blue], alpha = 255) => (red | (green << 8) | (blue << 16) | (alpha << 24)) >>> 0;

class DisplayImage {
  /** Return the image for `message`, the JSON form of the Python class. */
  static async decode(message) {
    const codes = new Uint8Array(sum(message.tiles.map(([height, width]) => Math.ceil(height) * Math.ceil(width))));
    const { readable, writable } = new DecompressionStream("deflate");
    const [reader, writer] = [readable.getReader(), writable.getWriter()];
    writer.write(decodeBase64(message.codes));
    writer.close();
    for (let offset = 0, chunk; (chunk = (await reader.read()).value); offset += chunk.length) codes.set(chunk, offset);
    return Object.assign(new DisplayImage(), message, { codes });
  }

  /** The [left, top, right, bottom] of all panels, in pixels from the beam. */
  get extent() {
    const xs = [];
    const ys = [];
    for (const [height, width, fsX, fsY, ssX, ssY, x, y] of this.tiles) {
      for (const [ss, fs] of [[0, 0], [0, width], [height, 0], [height, width]]) {
        xs.push(x + fs * fsX + ss * ssX);
        ys.push(y + fs * fsY + ss * ssY);
      }
    }
    return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
  }

  /** Draw all panels. `style` has the grey scale's `minValue` and `maxValue`, and `showMask`. */
  draw(context, style, isSmoothed) {
    const styleKey = JSON.stringify([style, theme.isDark]);
    if (styleKey !== this.styleKey) [this.styleKey, this.canvases] = [styleKey, this.renderPanels(style)];
    context.imageSmoothingEnabled = isSmoothed;
    this.tiles.forEach(([height, width, ...transform], panel) => {
      context.save();
      context.transform(...transform);
      context.drawImage(this.canvases[panel], 0, 0, width, height, 0, 0, width, height);
      context.restore();
    });
  }

  /** Return one canvas per panel, with one pixel per cell. */
  renderPanels({ minValue, maxValue, showMask }) {
    const colours = new Uint32Array(256);
    for (let level = 1; level < MASKED_BIT; level++) {
      const value = this.black + this.unit * Math.sinh((level - 1) * this.stride);
      const fraction = Math.min(Math.max((value - minValue) / (maxValue - minValue), 0), 1);
      const grey = Math.round(255 * (theme.isDark ? fraction ** 1.3 : 1 - fraction ** 1.3));
      colours[level] = packRgba([grey, grey, grey]);
      const tinted = MASK_COLOUR.map((channel) => (2 * channel + grey) / 3);
      colours[level + MASKED_BIT] = showMask ? packRgba(tinted) : colours[level];
    }
    colours[MASKED_BIT] = showMask ? packRgba(MASK_COLOUR) : 0;
    let offset = 0;
    return this.tiles.map(([height, width], panel) => {
      const imageData = new ImageData(Math.ceil(width), Math.ceil(height));
      const pixels = new Uint32Array(imageData.data.buffer);
      const codes = this.codes.subarray(offset, (offset += pixels.length));
      for (let i = 0; i < pixels.length; i++) pixels[i] = colours[codes[i]];
      const canvas = this.canvases?.[panel] ?? createElement("canvas", { width: imageData.width, height: imageData.height });
      canvas.getContext("2d").putImageData(imageData, 0, 0);
      return canvas;
    });
  }
}
