// The model's classes, and which of them are selected, hidden or locked.

export const BACKGROUND = 0;

export class ClassTable {
  /** Increases whenever a class is hidden or shown. */
  visibilityVersion = 0;
  #classesByValue;

  /** `labels` lists [name, value, color] of each foreground class. */
  constructor(labels) {
    this.foreground = labels.map(([name, value, color]) => ({ name, value, color }));
    this.all = [{ name: "background", value: BACKGROUND, color: [0, 0, 0] }, ...this.foreground];
    for (const labelClass of this.all) Object.assign(labelClass, { isHidden: false, isLocked: false });
    this.#classesByValue = new Map(this.all.map((labelClass) => [labelClass.value, labelClass]));
    this.selected = this.foreground[0];
  }

  get(value) {
    return this.#classesByValue.get(value);
  }

  /** Whether tools must leave the voxels of label `value` unchanged. What is hidden is never edited unseen. */
  isProtected(value) {
    const { isHidden, isLocked } = this.get(value);
    return isHidden || isLocked;
  }

  setHidden(labelClass, isHidden) {
    labelClass.isHidden = isHidden;
    this.visibilityVersion++;
  }
}
